"""APFL: Deng et al., 2020.
"Adaptive Personalized Federated Learning"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.
The client keeps a model v_i and a mixing weight a_i, and m = a_i * v_i + (1 - a_i) * w_i.

    client   a_i = clip(a_i - lr * <v_i - w_i, g(m)>, 0, 1), on a round's first batch only
             v_i -= own_lr * a_i * g(m)
             w_i -= lr * g(w_i), all three from the values before the step
    server   w = the average of the w_i, weighted by training samples
    scored   a_i * v_i + (1 - a_i) * w; a client that has never trained first trains a v_i beside w

Departures, beside the shared ones in docs/algorithms.md:
a_i moves once a round, as in the authors' code. On every batch it falls to 0, which is FedAvg,
because within an epoch w_i fits the client better than v_i. Their code also mixes logits, not
weights, adds 0.02 * a_i to a_i's gradient, and scores with w_i in place of w.
"""

from argparse import Namespace
from statistics import fmean

import torch
from torch import Tensor

import common
from common import Client, Net, PerClient


def client_update(
    client: Client, net: Net, w: Tensor, v: PerClient, a: PerClient, args: Namespace
) -> Tensor:
    w_i = w.clone()
    v_i = v.setdefault(client.id, w.clone())
    a_i = a.setdefault(client.id, w.new_tensor(args.alpha))
    sgd = client.sgd(w_i, args.lr)
    own_sgd = client.sgd(v_i, args.own_lr)
    for step, (x, y) in enumerate(client.batches(args.local_epochs)):
        g_m = net.grad(torch.lerp(w_i, v_i, a_i), x, y)  # lerp(w, v, a) = a * v + (1 - a) * w
        grad_a = 0 if step or args.fixed_alpha else (v_i - w_i).dot(g_m)
        own_sgd.step(g_m, times=a_i)
        a_i.sub_(sgd.lr * grad_a).clamp_(0, 1)
        sgd.step(net.grad(w_i, x, y))
    return w_i


def personal(
    client: Client, net: Net, w: Tensor, v: PerClient, a: PerClient, args: Namespace
) -> Tensor:
    if client.id in v:
        return torch.lerp(w, v[client.id], a[client.id])
    v_i = w.clone()
    own_sgd = client.sgd(v_i, args.own_lr)
    for x, y in client.batches(args.local_epochs):
        own_sgd.step(args.alpha * net.grad(torch.lerp(w, v_i, args.alpha), x, y))
    return torch.lerp(w, v_i, args.alpha)


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--own-lr", type=common.positive, help="step size of v_i (default: --lr)")
    add("--alpha", type=common.share, default=0.5, help="each client's first mixing weight")
    add("--fixed-alpha", action="store_true", help="do not learn the mixing weight")
    args = parser.parse_args(argv)
    args.own_lr = args.own_lr or args.lr
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={}, a={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.v, state.a, args)
        state.w = common.average(uploads, [client.n for client in selected])
        extra = {"mean_alpha": fmean(float(a_i) for a_i in state.a.values())}
        run.evaluate(lambda c: personal(c, net, state.w, state.v, state.a, args), extra=extra)
    return run.outcome()


if __name__ == "__main__":
    main()
