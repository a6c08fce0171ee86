"""State that stays in place from one request to the next."""
