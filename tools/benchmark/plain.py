"""FedAvg as it is usually written, for tools/bench.py to time.

It has deepcopy, DataLoader, torch.optim.SGD, one client after another, and torch's default threads.
It takes the scripts' flags, and has their split, model and first weights.
"""

import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import common


def main(argv: list[str] | None = None) -> None:
    args = common.make_parser(__doc__).parse_args(argv)
    if not args.out or args.fraction != 1 or args.noise or args.augment or args.new_clients:
        lacks = "--fraction, --noise, --augment or --new-clients"
        common.fail(f"the plain loop needs --out, and does not take {lacks}")
    args = common.checked(args)
    data = common.load_data(args)
    args = common.settled(args, data)

    def dataset(rows: np.ndarray) -> TensorDataset:
        x = common.to_input(data.x[rows], args.image_size).contiguous()
        return TensorDataset(x, torch.tensor(data.y[rows]))

    parts = common.partition(data, args).values()
    clients = [(dataset(part.train), dataset(part.test)) for part in parts]
    shape = common.to_input(data.x[:1], args.image_size).shape[1:]
    torch.manual_seed(args.seed)
    torch.backends.cudnn.allow_tf32 = False
    model = common.MODELS[args.model](shape, len(data.classes)).to(args.device)
    folder = Path(args.out)
    folder.mkdir(parents=True, exist_ok=True)
    metrics = folder / "metrics.jsonl"
    done = len(metrics.read_text().splitlines()) if metrics.exists() else 0
    if done:
        model.load_state_dict(torch.load(folder / "plain.pt", weights_only=True))

    for number in range(done + 1, args.rounds + 1):
        torch.manual_seed(args.seed + number)
        start = time.perf_counter()
        uploads = []
        for train, _ in clients:
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=args.lr)
            for _ in range(args.local_epochs):
                for x, y in DataLoader(
                    train, min(args.batch_size, len(train)), shuffle=True, drop_last=True
                ):
                    optimizer.zero_grad()
                    F.cross_entropy(local(x.to(args.device)), y.to(args.device)).backward()
                    optimizer.step()
            uploads.append((len(train), local.state_dict()))
        samples = sum(n for n, _ in uploads)
        model.load_state_dict(
            {key: sum(n / samples * w[key] for n, w in uploads) for key in model.state_dict()}
        )

        correct = 0
        with torch.no_grad():
            for _, test in clients:
                for x, y in DataLoader(test, 128):
                    correct += int((model(x.to(args.device)).argmax(1).cpu() == y).sum())
        accuracy = 100 * correct / sum(len(test) for _, test in clients)
        row = {"round": number, "accuracy": accuracy, "seconds": time.perf_counter() - start}
        torch.save(model.state_dict(), folder / "plain.pt")
        with open(metrics, "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
