"""FedAsync: Xie et al., 2019.
"Asynchronous Federated Optimization"

w is the server's model, and g is a batch's cross-entropy gradient. An arriving client began with
w_i = w_old, the server's model of k updates ago.

    client   w_i -= lr * (g(w_i) + rho * (w_i - w_old))
    server   w += alpha * s(k) * (w_i - w), at each arrival, where s(k) is 1 (constant),
             (k + 1) ** -0.5 (polynomial), or 1 / (10 * max(k - 4, 0) + 1) (hinge)
    scored   w

Departures, beside the shared ones in docs/algorithms.md:
k is drawn uniformly from the seed, not timed, and at the default --max-staleness 4 the hinge is
constant. A round is one arrival of each client that FedAvg would select, in random order. Each
arrival may depend on the last, so they run one at a time.
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net


def discount(k: int, weighting: str) -> float:
    if weighting == "polynomial":
        return (k + 1) ** -0.5
    if weighting == "hinge":
        return 1 / (10 * max(k - 4, 0) + 1)
    return 1


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    w_i = w.clone()
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(w_i, x, y).add_(w_i - w, alpha=args.rho))
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--alpha", type=common.share, default=0.8, help="weight of a fresh arrival")
    add("--rho", type=common.nonnegative, default=0.005, help="pull towards the model received")
    add("--max-staleness", type=common.whole, default=4, help="the largest k")
    add(
        "--weighting",
        choices=["constant", "polynomial", "hinge"],
        default="polynomial",
        help="s(k)",
    )
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), older=[])

    for _ in run.rounds():
        selected = run.select()
        for i in run.rng("arrivals").permutation(len(selected)):
            history = [state.w, *state.older]  # newest first
            k = int(selected[i].rng("staleness").integers(len(history)))
            [w_i] = run.map(client_update, [selected[i]], net, history[k], args)
            state.w = state.w.lerp(w_i, args.alpha * discount(k, args.weighting))
            state.older = history[: args.max_staleness]
        run.evaluate(lambda client: state.w)
    return run.outcome()


if __name__ == "__main__":
    main()
