"""pFedMe: Dinh et al., 2020.
"Personalized Federated Learning with Moreau Envelopes"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.
theta_i is the client's personal model, and starts each round as w.

    client   theta_i -= inner_lr * (g(theta_i) + lam * (theta_i - w_i)), inner_steps times a batch
             w_i -= lr * lam * (w_i - theta_i)
    server   w += server_mix * (the average of the w_i, weighted by training samples - w)
    scored   w_i at the end of the client's update, which it keeps in theta_i's place;
             a client that has never trained takes this update on a copy

Departures, beside the shared ones in docs/algorithms.md:
the paper scores theta_i, which has just taken its steps on one batch and so swings from round to
round. We score w_i, as the authors' code does. Both also train unselected clients, and the code
adds a small weight decay.
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net, PerClient


def client_update(client: Client, net: Net, w: Tensor, theta: PerClient, args: Namespace) -> Tensor:
    w_i = w.clone()
    theta_i = w.clone()
    sgd = client.sgd(theta_i, args.inner_lr)
    for x, y in client.batches(args.local_epochs):
        for _ in range(args.inner_steps):
            sgd.step(net.grad(theta_i, x, y).add_(theta_i - w_i, alpha=args.lam))
        w_i.lerp_(theta_i, args.lr * args.lam)  # w_i -= lr * lam * (w_i - theta_i)
    theta[client.id] = w_i
    return w_i


def personal(client: Client, net: Net, w: Tensor, theta: PerClient, args: Namespace) -> Tensor:
    return theta[client.id] if client.id in theta else client_update(client, net, w, {}, args)


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--lam", type=common.nonnegative, default=15.0, help="pull between theta_i and w_i")
    add("--inner-steps", type=common.count, default=5, help="steps of theta_i on each batch")
    add("--inner-lr", type=common.nonnegative, default=0.01, help="step size of theta_i")
    add("--server-mix", type=common.nonnegative, default=1.0, help="server step, the paper's beta")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), theta={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.theta, args)
        mean = common.average(uploads, [client.n for client in selected])
        state.w += args.server_mix * (mean - state.w)
        run.evaluate(lambda client: personal(client, net, state.w, state.theta, args))
    return run.outcome()


if __name__ == "__main__":
    main()
