"""Your own sites: what each gains over training alone. Give it your data and flags, as in

    bash run_all.sh sites --dataset scans --layout client/class --pretrained resnet18.a1_in1k

Every picture is tested once, over four folds, and nothing is tuned. Then each method trains on all
the data, and its models are saved.
"""

from ._paper import pooled, rows

by_name = {row["name"]: row for row in rows}

FLAGS = "--rounds 50 --eval-every 10"
ROWS = [*(by_name[name] for name in ("Local", "FedAvg", "FedAvg+FT", "FedMTO")), pooled]
FOLDS = True
