"""Settings under which one algorithm is another, and what must hold for every script."""

import numpy as np
import pytest
import torch

import oracles
from helpers import NINE, OPTIONS, SCRIPTS, launch, record, scores
from test_oracles import flat

LOCAL = "fedmto --no-combine --lam 0 --own-lr 0.03"
LAST_UPLOAD = "fedmto --first-weight 1 --weight-lr 0 --lam 0 --own-lr 0.03"
PFEDME = "pfedme --inner-steps 1 --inner-lr 0.03 --lam 4 --lr 0.25"

# this, equals that, and no longer does with these flags
REDUCTIONS = [
    ("fedprox --mu 0", "fedavg", "--mu 1"),
    ("perfedavg --inner-lr 0", "fedavg", "--inner-lr 0.01"),
    ("perfedavg --inner-lr 0 --hessian-free", "fedavg", "--inner-lr 0.01"),
    ("fedmto --first-weight 1 --weight-lr 0 --score fitted", "fedavg", "--weight-lr 10"),
    ("apfl --alpha 0 --fixed-alpha", "fedavg", "--alpha 0.5"),
    ("apfl --alpha 1 --fixed-alpha", LOCAL, "--alpha 0.5"),
    ("fedproto --lam 0 --predict head --fraction 1", LOCAL + " --fraction 1", "--lam 1"),
    (PFEDME, LAST_UPLOAD, "--inner-steps 2"),
    ("extras.finetuned --adapt-steps 0", "fedavg", "--adapt-steps 1"),
    ("extras.pooled --clients 1", "fedavg --clients 1", None),
    ("extras.pooled --batch-size 999 --fraction 1", "fedavg --batch-size 999 --fraction 1", "--batch-size 8"),
    ("extras.local --fraction 1", LOCAL + " --fraction 1", None),
    ("extras.ditto --lam 0 --own-lr 0.03", LOCAL, "--lam 1"),
    ("extras.ditto --lam 1", "fedmto --no-combine --lam 1", None),
    ("extras.fedala --weight-lr 0", "fedavg", "--weight-lr 10"),
    ("fedmto --first-weight 1 --weight-lr 0 --score combined", "fedavg", "--first-weight 0.5"),
    ("fedper --clients 1", "fedavg --clients 1", None),
]


def distance(a, b):
    return float((torch.stack(a) - torch.stack(b)).abs().max())


@pytest.mark.parametrize("this, that, opposite", REDUCTIONS)
def test_reduction(this, that, opposite, tiny):
    reduced, target = record(this, *tiny), record(that, *tiny)
    assert distance(reduced.scored, target.scored) < 1e-5
    assert [row["correct"] for row in reduced.metrics] == [row["correct"] for row in target.metrics]
    if opposite:
        assert distance(record(f"{this} {opposite}", *tiny).scored, target.scored) > 1e-3


@pytest.mark.parametrize(
    "command",
    [
        "fedmto --lam 1 --weight-lr 100",
        LOCAL,
        "apfl",
        "apfl --alpha 1 --fixed-alpha",
        "extras.ditto",
        "extras.finetuned",
    ],
)
def test_the_server_does_not_see_personal_models(command, tiny):
    own, fedavg = ([state["w"] for state in record(script, *tiny).states] for script in (command, "fedavg"))
    assert distance(own, fedavg) < 1e-6


@pytest.mark.parametrize("batch, equal", [(1000, True), (8, False)])
def test_full_batch_fedavg_is_gradient_descent(batch, equal, tiny):
    seen = record("fedavg --fraction 1", *tiny, "--batch-size", batch)
    world, net = oracles.World(seen), seen.run.net
    x, y = (torch.cat(part) for part in zip(*map(world.data, world.everyone), strict=True))
    for state in seen.states:
        oracles.descend(world.first, oracles.ce(world.first, x, y), world.args.lr)
        assert ((flat(state["w"], net) - flat(world.first, net)).abs().max() < 1e-5) == equal


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "fedavg"])
def test_no_default_is_fedavg(script, tiny):
    own, fedavg = (record(name, *tiny, "--rounds", 2).scored for name in (script, "fedavg"))
    assert distance(own, fedavg) > 1e-5


@pytest.mark.parametrize(
    "command", [*SCRIPTS, "perfedavg --hessian-free", "fedmto --validate", "fedmto --score fitted --augment"]
)
def test_test_data_never_reaches_a_model(command, arrays, tiny):
    rng, (x, y) = np.random.default_rng(0), arrays.values()
    layout = {"client": np.arange(200) // 40, "test": np.arange(200) % 4 == 0}
    np.savez("a.npz", x=x, y=y, **layout)
    x, y = x.copy(), y.copy()
    x[layout["test"]], y[layout["test"]] = rng.integers(0, 256, (50, 20, 20)), rng.integers(0, 10, 50)
    np.savez("b.npz", x=x, y=y, **layout)
    a, b = (record(command, *tiny, "--device", "cpu", "--rounds", 2, "--dataset", f"{name}.npz") for name in "ab")
    assert distance(a.scored, b.scored) == 0
    assert (a.metrics == b.metrics) == ("--validate" in command)


@pytest.mark.parametrize("script", SCRIPTS)
def test_workers_and_resuming_do_not_change_a_result(script, tiny):
    flags = [*tiny, "--device", "cpu", *OPTIONS]
    unbroken = record(script, *flags, "--workers", 1)
    launch(script, *flags, "--workers", 2, "--out", "run", "--rounds", 1)
    resumed = record(script, *flags, "--workers", 2, "--out", "run")
    assert distance(resumed.scored, unbroken.scored[1:]) == 0
    assert scores("run") == unbroken.metrics


@pytest.mark.parametrize("script", [*NINE, "extras.local", "extras.ditto", "extras.fedala"])
def test_bytes_are_what_the_method_uploads(script, tiny):
    seen = record(script, *tiny, "--rounds", 1)
    head, body = 128 * 10 + 10, 16 * 26 + 32 * 401 + 128 * 129
    held = sum(len(seen.run.clients[i].y.unique()) for i in seen.selected[0])
    expected = {"fedper": 3 * 4 * body, "fedrep": 3 * 4 * body, "fedproto": held * (4 * 128 + 8 + 8), "extras.local": 0}
    assert seen.metrics[0]["bytes"] == expected.get(script, 3 * 4 * (body + head))


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    "flags",
    [
        # One is selected, and each has one sample to train on and one to test on.
        "--clients 100 --fraction 0 --beta 0.0001 --pool --eval-every 2",
        "--clients 10 --batch-size 64 --beta 100000 --validate --eval-every 2",
        "--clients 10 --split pathological --classes-per-client 1 --noise 0.1 --image-size 16 --save-models",
    ],
)
def test_hard_settings_finish_with_every_client_scored(script, flags, tiny):
    launch(script, *tiny, *flags.split(), "--rounds", 2, "--out", "run")
    last = scores("run")[-1]
    assert last["round"] == 2 and len(last["total"]) == int(flags.split()[1]) and min(last["total"]) >= 1


@pytest.mark.parametrize("script", [*SCRIPTS, "fedmto --score fitted"])
def test_scoring_changes_no_state(script, tiny):
    often, once = (launch(script, *tiny, "--eval-every", every).metrics[-1] for every in (1, 3))
    assert often["loss"] == once["loss"]
