"""What the user asks for: the values of `dims`, and the environment."""
