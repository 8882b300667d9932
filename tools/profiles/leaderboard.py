"""Fashion-MNIST at beta 0.1, on the partition and protocol of PFLlib's leaderboard, for 80 rounds.

fashion-mnist-pfllib.npz holds each image's client and whether it is a test image, in torchvision's
order with training before test. PFLlib's generator (commit d832e76) drew it with its own seed. The
leaderboard does not name its partition, but on MNIST the same procedure gives all 20 client sizes
in PFLlib's README.

We do not know the methods' own flags on the leaderboard. Here they are at our defaults, except that
FedRep's --head-epochs and APFL's --alpha are PFLlib's defaults, and Per-FedAvg adapts with the
protocol's step size, since PFLlib's has no other.
"""

from _paper_grid import rows

others = "Local", "FedAvg+FT", "BaseMTO1", "BaseMTO2", "FedRep", "Per-FedAvg", "APFL"

FLAGS = "--dataset fashion-mnist --model cnn --batch-size 10 --lr 0.005 --rounds 80"
ROWS = [row for row in rows if row["name"] not in others] + [
    dict(name="FedRep", script="fedrep.py", flags="--head-epochs 1", cost=1.3),
    dict(name="Per-FedAvg", script="perfedavg.py", flags="--inner-lr 0.005", cost=2),
    dict(name="APFL", script="apfl.py", flags="--alpha 1", cost=2.1),
    dict(name="Ditto", script="extras/ditto.py", cost=2),
    dict(name="FedALA", script="extras/fedala.py", cost=1.7),
]
SETTINGS = [dict(name="0.1", partition="fashion-mnist-pfllib.npz", seconds=22)]
