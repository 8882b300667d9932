"""Fashion-MNIST at beta 0.1, on the partition and protocol of PFLlib's leaderboard, for 80 rounds.

fashion-mnist-pfllib.npz holds each image's client and whether it is a test image, in torchvision's
order with training before test. PFLlib's generator (commit d832e76) drew it with its own seed. The
leaderboard does not name its partition, but on MNIST the same procedure gives all 20 client sizes
in PFLlib's README.

We do not know the methods' own flags on the leaderboard. Here they are at our defaults, except that
FedRep's --head-epochs is PFLlib's default, Per-FedAvg adapts for one step, and every step has the
protocol's size, since PFLlib has no other.
"""

from ._paper import rows

flags_of = {
    "FedRep": "--head-epochs 1",
    "Per-FedAvg": "--inner-lr 0.005 --adapt-steps 1",
    "FedMTO": "--own-lr 0.005",
    "Ditto": "--own-lr 0.005",
}
listed = [row for row in rows if row["name"] not in ("Local", "FedAvg+FT")]
listed.append(dict(name="Ditto", script="extras/ditto.py", cost=2))

FLAGS = "--dataset fashion-mnist --model cnn --batch-size 10 --lr 0.005 --rounds 80"
ROWS = [row | {"flags": flags_of.get(row["name"], "")} for row in listed]
SETTINGS = [dict(name="0.1", partition="fashion-mnist-pfllib.npz", seconds=22, named=False)]
