"""What tools/report.py is made of: the runs, their tables and figures, and the files."""
