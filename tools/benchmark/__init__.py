"""What tools/bench.py is made of, and the baselines that it times beside our commands."""
