"""What tools/bench.py times beside the scripts."""
