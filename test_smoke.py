"""Every script, end to end on made-up pictures, must beat each client's commonest class.

Run it with `python test_smoke.py`, or with pytest. It needs only common.py and the scripts.
"""

import importlib
import struct
import tempfile
import unittest
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

SCRIPTS = "fedavg fedprox fedper fedrep perfedavg pfedme apfl fedproto fedmto".split()
EXTRAS = "ditto fedala fedasync fednova fedpac finetuned kafal local pooled".split()
FLAGS = "--dataset mnist --model small --clients 4 --beta 1 --rounds 4 --eval-every 4"
FLAGS += " --batch-size 10 --lr 0.02"
MARGIN = 20  # points above the commonest class


def write_made_up_mnist(folder):
    """Each class is a pattern of its own under noise, in the files that torchvision reads."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2, (10, 4, 4)).repeat(4, 1).repeat(4, 2)
    for name, size in ("train", 600), ("t10k", 200):
        y = rng.integers(10, size=size, dtype=np.uint8)
        x = (150 * patterns[y] + rng.integers(100, size=(size, 16, 16))).astype(np.uint8)
        images = struct.pack(">4i", 2051, *x.shape) + x.tobytes()
        labels = struct.pack(">2i", 2049, size) + y.tobytes()
        (folder / f"{name}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(labels)


class Smoke(unittest.TestCase):
    def test_every_script_learns(self):
        has_extras = Path(__file__).with_name("extras").is_dir()
        names = SCRIPTS + [f"extras.{name}" for name in EXTRAS if has_extras]
        scripts = {name: importlib.import_module(name) for name in names}
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_made_up_mnist(Path("data/MNIST/raw"))
            for name, script in scripts.items():
                # With a tenth of the labels, KAFAL's epoch is a tenth of the steps.
                epochs = 10 if name == "extras.kafal" else 1
                with redirect_stdout(StringIO()):
                    run = script.main(f"{FLAGS} --local-epochs {epochs}")
                accuracy = run.metrics[-1]["accuracy"]
                print(f"{name:18}{accuracy:6.1f}")
                self.assertGreater(accuracy, run.config["floor"] + MARGIN, name)


if __name__ == "__main__":
    unittest.main()
