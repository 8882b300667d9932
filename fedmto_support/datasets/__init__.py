"""A user's files to plain arrays."""
