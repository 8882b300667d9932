"""What tools/experiment.py is made of: the file, its jobs, their checks, the search, running."""
