"""The training options, new clients, and use from Python."""

import importlib
import pickle
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import torchvision.transforms.functional as TF

import common
import oracles
import tools
from helpers import edited, held_out, launch, make_run, record, scores
from test_oracles import flat

PARSE = "    args = parser.parse_args(argv)\n"


def test_augmenting_crops_and_flips_training_batches_and_nothing_else(tiny):
    plain, run = (make_run(*tiny, "--device", "cpu", *flag) for flag in ([], ["--augment"]))
    ways, seen = list(product(range(9), range(9), [False, True])), set()
    client = max(run.clients, key=lambda client: client.n)
    for (x, y), (clean, labels) in zip(client.batches(4), plain.clients[client.id].batches(4), strict=True):
        padded = TF.pad(clean, 4, fill=-1)
        crops = [TF.crop(TF.hflip(padded) if flip else padded, top, left, 20, 20) for top, left, flip in ways]
        matches = (torch.stack(crops) == x).flatten(2).all(2)  # [ways, batch]
        assert matches.any(0).all() and torch.equal(y, labels)
        seen |= {ways[i] for i in matches.int().argmax(0)}
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [9, 9, 2]
    assert torch.equal(held_out(run, client)[0], held_out(plain, client)[0])
    assert next(client.batches(1, "head", [torch.ones(9, 3)]))[0].eq(1).all()


@pytest.mark.parametrize("side, kernel", [(20, 3), (65, 7)])
def test_resnet_gets_its_own_gradient(side, kernel):
    torch.manual_seed(0)
    build, x, y = common.MODELS["resnet18-gn"], torch.randn(2, 1, side, side), torch.arange(2)
    net, module = common.Net(build((1, side, side), 10), (1, side, side), "cpu"), build((1, side, side), 10)
    module.load_state_dict(net.module(net.initial()).state_dict())
    expected = flat(oracles.gradient(module, oracles.ce(module, x, y)), net)
    assert (flat(net.grad(net.initial(), x, y), net) - expected).norm() < 0.01 * expected.norm()
    their_stem_and_head = 64 * 3 * 7**2 + 513 * 1000
    assert net.size == 11_689_512 - their_stem_and_head + 64 * kernel**2 + 513 * 10


def test_new_clients_wait_and_are_scored_apart(tiny):
    flags = [*tiny, "--fraction", 1, "--new-clients", 2]
    joining, never = record("fedper --join-round 3", *flags), record("fedper", *flags)
    assert joining.selected == [[0, 1, 2], [0, 1, 2], [0, 1, 2, 3, 4]] and never.selected == [[0, 1, 2]] * 3
    assert joining.metrics[:2] == never.metrics[:2] and set(never.states[-1]["heads"]) == {0, 1, 2}
    for row in joining.metrics:
        assert row["total"] + row["new"]["total"] == [
            len(held_out(joining.run, client)[1]) for client in joining.run.clients
        ]
        for part, clients in (row, 3), (row["new"], 2):
            assert len(part["total"]) == clients and part["accuracy"] == 100 * sum(part["correct"]) / sum(part["total"])


def test_a_script_that_trains_everyone_refuses_new_clients(tiny):
    with pytest.raises(SystemExit, match="--new-clients needs"):
        edited("fedavg", "run.select()", "run.clients")([*tiny, "--new-clients", 1])


@pytest.mark.parametrize("flag", ["--momentum=0.9", "--weight-decay=0.1", "--lr-decay=0.5"])
def test_only_a_script_that_says_sgd_takes_its_flags(flag, tiny):
    with pytest.raises(SystemExit, match=flag):
        edited("fedavg", ", sgd=True", "")([*tiny, flag])


def test_a_scripts_own_flag_may_not_have_a_shared_name(tiny):
    with pytest.raises(SystemExit, match="--layout is a flag of every script"):
        edited("fedavg", PARSE, f'    parser.add_argument("--layout")\n{PARSE}')(tiny)


def test_main_returns_a_record_of_the_run(tiny):
    run = launch("fedavg --out run", *tiny)
    assert run.metrics == common.read_metrics("run") and len(scores(run.folder)) == run.config["rounds"] == 3
    assert launch("fedavg --out run", *tiny) == pickle.loads(pickle.dumps(run)) != launch("fedavg", *tiny)


@pytest.mark.parametrize("command, script", [("bin/fedper", "fedper"), ("fedmto-local.exe", "local")])
def test_an_installed_command_runs_its_script_and_returns_nothing(command, script, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "fedmto_extras", importlib.import_module("extras"))
    monkeypatch.setattr(sys, "argv", [command, *map(str, tiny), "--out", "run"])
    assert tools.script() is None and f'"algorithm": "{script}"' in Path("run/config.json").read_text()


def test_changing_args_in_the_loop_gets_one_warning(tiny, capsys):
    edited("fedavg", "        selected =", "        args.lr *= 0.5\n        selected =")(tiny)
    assert capsys.readouterr().err.count("warning: args.lr changed") == 1
