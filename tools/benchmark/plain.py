"""FedAvg as it is usually written, for tools/bench.py to time.

It has deepcopy, DataLoader, torch.optim.SGD, one client after another, and torch's default threads.
It takes the scripts' flags, and has their split, model and first weights.
"""

import copy
import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import common
from fedmto_support import config


def main(argv: list[str] | None = None) -> None:
    args = common.make_parser(__doc__).parse_args(argv)
    if not args.out or args.fraction != 1 or args.noise or args.augment or args.new_clients:
        lacks = "--fraction, --noise, --augment or --new-clients"
        common.fail(f"the plain loop needs --out, and does not take {lacks}")
    (args, data), folder = config.with_data(args), Path(args.out)
    clients = [
        [
            TensorDataset(
                common.to_input(data.x[s], args.image_size).contiguous(), torch.tensor(data.y[s])
            )
            for s in (part.train, part.test)
        ]
        for part in common.partition(data, args).values()
    ]
    torch.manual_seed(args.seed)
    torch.backends.cudnn.allow_tf32 = False
    model = common.MODELS[args.model](clients[0][0][0][0].shape, len(data.classes)).to(args.device)
    folder.mkdir(parents=True, exist_ok=True)
    if done := len(common.read_metrics(folder)):
        model.load_state_dict(torch.load(folder / "plain.pt", weights_only=True))

    for number in range(done + 1, args.rounds + 1):
        torch.manual_seed(args.seed + number)
        start, uploads = time.perf_counter(), []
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
        with open(folder / "metrics.jsonl", "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
