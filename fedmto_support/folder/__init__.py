"""A run folder: what identifies its run, what state it is in, and its files."""
