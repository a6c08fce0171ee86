"""What is built on a session or a plan: explain, verify, tune, export and patch."""
