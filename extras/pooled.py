"""Pooled: one model trains on all the clients' training data, as if the data could be shared.

It is the ceiling for a shared model. Under label skew, personal models can pass it.
w is the model, and g is a batch's cross-entropy gradient.

    server   w -= lr * g(w), for local_epochs over all clients' samples, shuffled together
    scored   w
"""

import torch

import common


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    args = parser.parse_args(argv)
    common.note_unused(args, "by pooled training", "fraction")
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial())

    for _ in run.rounds():
        members = run.members()
        images = torch.cat([client.x for client in members])
        labels = torch.cat([client.y for client in members])
        host = members[0]  # which lends its shuffle and its optimiser
        sgd = host.sgd(state.w, args.lr)
        for x, y in host.batches(args.local_epochs, data=(images, labels)):
            sgd.step(net.grad(state.w, x, y))
        run.evaluate(lambda client: state.w)
    return run.outcome()


if __name__ == "__main__":
    main()
