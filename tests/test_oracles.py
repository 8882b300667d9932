"""The scripts against the float64 oracles, with flags that make every term large."""

from itertools import accumulate

import pytest
import torch
from torch import nn

import extra_oracles
import oracles
import perfedavg
from helpers import SCRIPTS, held_out, make_run, record

CASES = {
    "fedavg --local-epochs 2": ["weighting"],
    "fedprox --mu 1": ["proximal", "weighting"],
    "fedper": ["own head", "new client", "weighting"],
    "fedrep --head-epochs 2": ["own head", "new client", "head epochs", "frozen head", "weighting"],
    "perfedavg --inner-lr 0.03 --adapt-steps 3": ["inner step", "adaptation", "weighting"],
    "perfedavg --inner-lr 0.1 --adapt-steps 1 --hessian-free --model smooth": ["inner step", "hessian", "adaptation"],
    "pfedme --lam 8 --inner-steps 2 --server-mix 0.7": (
        ["proximal", "inner steps", "server mix", "scores w_i", "new client"]
    ),
    "apfl --alpha 0.9999 --lr 0.1 --model smooth --local-epochs 2": [
        "personal step",
        "alpha step",
        "clip",
        "weighting",
    ],
    "apfl --alpha 0.7 --own-lr 0.05": ["personal step", "own step", "alpha step", "once a round", "new client"],
    "fedproto --lam 2 --fraction 0.4": ["prototype term", "weighting", "older uploads", "new client"],
    "fedmto --lam 1 --weight-lr 100 --weight-epochs 2 --first-weight 1 --score combined": (
        ["regulariser", "weight step", "lower clip", "upper clip", "initialisation", "weighting"]
    ),
    "fedmto --lam 1 --weight-lr 100": ["regulariser", "weight step", "initialisation", "own step", "new client"],
    "fedmto --lam 1 --no-combine": ["regulariser"],
    "fedmto --weight-lr 100 --score fitted": ["first weight", "fitted score"],
    "extras.local": ["own model", "new client"],
    "extras.finetuned --adapt-steps 3": ["adaptation", "weighting"],
    "extras.pooled --model smooth": ["everyone"],
    "extras.ditto --lam 1": ["regulariser", "weighting", "own step", "new client"],
    "extras.fedala --weight-lr 10 --max-weight-epochs 14": ["share", "first fit", "settling", "upper clip"],
    "extras.fedala --weight-lr 10 --max-weight-epochs 12 --threshold 0": ["first fit"],
    "extras.fednova --max-epochs 3": ["normalisation", "drawn epochs"],
    "extras.fedasync --rho 1": ["staleness", "proximal", "discount", "mixing"],
    "extras.fedasync --weighting hinge --max-staleness 8 --fraction 1": ["discount"],
    "extras.fedasync --weighting constant": ["staleness"],
    "extras.fedpac --head-lr 0.03 --beta 1": ["variance", "centroids", "head epoch", "alignment"],
    "extras.kafal --rounds-per-cycle 2 --first-labels 0.5 --local-epochs 2 --nu 0.3 --beta 1": (
        ["picking", "restart", "balance", "distillation", "mixing"]
    ),
    "extras.kafal --rounds-per-cycle 2 --pick random": ["restart"],
}
OWN = {"extras.fednova": "--max-epochs 3", "extras.kafal": "--first-labels 0.5 --local-epochs 2"}
OWN |= {"extras.fedpac": "--head-lr 0.01 --beta 1", "extras.fedala": "--max-weight-epochs 2"}
OWN |= {"perfedavg": "--adapt-steps 1", "extras.finetuned": "--adapt-steps 1"}
for script in SCRIPTS:  # which steps the training options touch
    options = "--momentum 0.5 --weight-decay 0.1 --lr-decay 0.7 --rounds 2 --lr 0.01"
    options += " --model smooth"  # at a kink, rounding alone can outweigh 1% of terms this small
    CASES[f"{script} {options} {OWN.get(script, '')}"] = ["momentum", "decay", "lr decay"]


def flat(value, net):
    """All numbers in a script's or an oracle's value, in one order: dicts by key, models by their parameters."""
    if isinstance(value, torch.Tensor) and value.shape == (net.size,):
        value = net.module(value)
    if isinstance(value, nn.Module):
        value = list(value.parameters())
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return torch.cat([torch.zeros(0).double(), *(flat(item, net) for item in value)])
    return torch.as_tensor(value).detach().cpu().double().flatten().clone()


@pytest.mark.parametrize("command", CASES)
def test_script_matches_oracle(command, tiny, smooth):
    seen = record(command, *tiny)
    oracle = getattr(extra_oracles if "extras." in command else oracles, command.split()[0].removeprefix("extras."))

    def history(rounds):
        return (flat([list(scored), state], seen.run.net) for scored, state in rounds)

    def gaps_so_far(rounds):
        """Round by round, so that a term which shows early spares the oracle its later rounds."""
        return accumulate(((a - b).norm() for a, b in zip(history(rounds), expected, strict=True)), torch.hypot)

    expected = list(history(oracle(oracles.World(seen))))
    *_, gap = gaps_so_far(zip(seen.scored, seen.states, strict=True))
    assert gap < 1e-4 * torch.cat(expected).norm()
    for term in CASES[command]:
        assert any(gap < 0.01 * without for without in gaps_so_far(oracle(oracles.World(seen, off=term)))), term


def test_some_combination_weights_are_clipped_and_some_are_not(tiny):
    A = torch.cat(list(record("fedmto --lam 1 --weight-lr 100 --weight-epochs 2", *tiny).states[-1]["A"].values()))
    assert (A == 0).any() and (A == 1).any() and ((0 < A) & (A < 1)).any()


def test_hessian_free_product_matches_autograd(tiny, smooth):
    seen = record("fedavg --rounds 1", *tiny, *smooth)
    net, client, world = seen.run.net, seen.run.clients[0], oracles.World(seen)
    u = net.grad(net.initial(), client.x[:8], client.y[:8])
    parameters = list(world.first.parameters())
    grads = torch.autograd.grad(oracles.ce(world.first, *world.data(0)), parameters, create_graph=True)
    exact = flat(torch.autograd.grad(torch.cat([g.flatten() for g in grads]) @ flat(u, net), parameters), net)
    product = flat(perfedavg.hessian_times(net, net.initial(), u, client.x, client.y), net)
    assert (product - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize("command", ["fedper", "fedproto", "fedproto --predict head"])
def test_metrics_match_a_direct_count(command, tiny):
    seen = record(command, *tiny, "--clients", 12, "--fraction", 0.1)
    world = oracles.World(seen)
    for row, (scored, state) in zip(seen.metrics, getattr(oracles, command.split()[0])(world), strict=True):
        hits, losses = [], []
        for client, module in zip(seen.run.clients, scored, strict=True):
            x, y = held_out(seen.run, client)[0].cpu().double(), held_out(seen.run, client)[1].cpu()
            guess = module(x).argmax(1).tolist()
            if command == "fedproto" and (own := [k for k in set(client.y.tolist()) if state["known"][k]]):
                guess = [min(own, key=lambda k, z=z: (z - state["C"][k]).norm()) for z in module.body(x)]
            hits.append((torch.tensor(guess) == y).double())
            losses.append(nn.functional.cross_entropy(module(x), y, reduction="none").detach())
        each = torch.stack([100 * hit.mean() for hit in hits])
        assert row["correct"] == [hit.sum() for hit in hits] and row["total"] == [len(hit) for hit in hits]
        expected = [100 * torch.cat(hits).mean(), each.mean(), each.std(correction=0), each.sort()[0][:2].mean()]
        assert [row[key] for key in ("accuracy", "mean", "std", "worst10")] == pytest.approx(list(map(float, expected)))
        assert row["loss"] == pytest.approx(float(torch.cat(losses).mean()), rel=1e-4)


def test_a_gradient_is_fresh_and_leaves_the_model_alone(tiny):
    run = make_run(*tiny)
    w, (a, b) = run.net.initial(), run.clients[:2]
    first = run.net.grad(w, a.x, a.y)
    kept = first.clone()
    assert not torch.equal(run.net.grad(w, b.x, b.y), kept)
    assert torch.equal(first, kept) and torch.equal(w, run.net.initial())
