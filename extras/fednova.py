"""FedNova: Wang et al., 2020.
"Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.
p_i is the client's share of the selected clients' training samples.

    client   w_i -= lr * g(w_i), for tau_i steps; it uploads D_i = w - w_i and tau_i
    server   w -= sum(p_i * tau_i) * sum(p_i * D_i / tau_i)
             with --momentum, tau_i is the total weight that its steps gave to their gradients
    scored   w

Departures, beside the shared ones in docs/algorithms.md:
the paper's form for proximal terms is left out.
"""

from argparse import Namespace
from statistics import fmean

from torch import Tensor

import common
from common import Client, Net


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> tuple[Tensor, float]:
    w_i = w.clone()
    tau_i = 0.0
    weight = 0.0
    epochs = args.local_epochs
    if args.max_epochs:
        epochs = int(client.rng("epochs").integers(args.max_epochs)) + 1
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(epochs):
        sgd.step(net.grad(w_i, x, y))
        weight = sgd.momentum * weight + 1  # of the gradients in this step
        tau_i += weight
    return w - w_i, tau_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    parser.add_argument(
        "--max-epochs", type=common.whole, default=0, help="draw epochs from 1 to this; 0 is off"
    )
    args = parser.parse_args(argv)
    if args.max_epochs:
        common.note_unused(args, "with --max-epochs", "local_epochs")
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial())

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, args)
        sizes = [client.n for client in selected]
        tau = fmean([tau_i for _, tau_i in uploads], sizes)
        state.w = state.w - tau * common.average([D_i / tau_i for D_i, tau_i in uploads], sizes)
        run.evaluate(lambda client: state.w)
    return run.outcome()


if __name__ == "__main__":
    main()
