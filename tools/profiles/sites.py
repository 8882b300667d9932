"""Your own sites: what each gains over training alone. Give it your data and flags, as in

    bash run_all.sh sites --dataset scans --layout client/class --pretrained resnet18.a1_in1k

Validation samples pick each run's round, and nothing else is tuned.
"""

from ._paper import rows

FLAGS = "--keep-best"
ROWS = [row for row in rows if row["name"] != "FedProx"]
SEEDS = [0, 1, 2]
