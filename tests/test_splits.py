"""Seeded properties of the test set, the splits and the batches."""

import numpy as np
import pytest
import torch

import common
from helpers import held_out, launch, make_run, refusal

LABELS = np.repeat(np.arange(10), 600)
KINDS = ["dirichlet", "pathological", "iid", "quantity"]


def split(y, flags, **columns):
    args = common.make_parser("").parse_args(["--split", "dirichlet", *flags.split()])
    data = common.Data(np.zeros((1, 1, 1, 1)), y, [], **columns)
    return list(common.partition(data, common.settled(args, data)).values())


def label_counts(y, parts, side=slice(None)):
    return np.array([np.bincount(y[np.r_[part[side]]], minlength=y.max() + 1) for part in parts])


def side_of(parts, name):
    return sorted(np.concatenate([getattr(part, name) for part in parts]))


@pytest.mark.parametrize("pool", ["", "--pool"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_sample_is_used_once_and_every_client_has_both_kinds(kind, pool):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        classes, clients = rng.integers(2, 12), rng.choice([6, 20, 1000], p=[0.45, 0.45, 0.1])
        y = rng.permutation(np.repeat(np.arange(classes), rng.integers(2 * clients, 5 * clients, classes)))
        parts = split(y, f"--split {kind} --clients {clients} --beta {10 ** rng.uniform(-4, 5)} --seed {seed} {pool}")
        assert len(parts) == clients
        assert np.array_equal(np.sort(np.concatenate([np.r_[part] for part in parts])), np.arange(len(y)))
        for train, test, _ in parts:
            assert len(train) >= 1 and len(test) >= 1
            assert not pool or abs(len(test) - (len(train) + len(test)) / 4) <= 0.5


@pytest.mark.parametrize("own", [{}, {"test": np.arange(6000) % 7 == 0}, {"client": np.arange(6000) % 7}])
def test_no_flag_moves_a_sample_across_the_line(own):
    flags = [f"--split {kind} --seed {i} --beta {1 + i} --clients {10 + i}" for i, kind in enumerate(KINDS)]
    flags += ["--split given", "--split given --seed 1 --keep-best"] * ("client" in own)
    first, *others = (side_of(split(LABELS, each, **own), "test") for each in flags)
    assert all(other == first for other in others)
    if "test" in own:
        assert first == list(np.flatnonzero(own["test"]))
    else:
        assert np.bincount(LABELS[first]) == pytest.approx([150] * 10, abs=7 if own else 0)
    if "client" in own:
        assert np.bincount(own["client"][first]).tolist() == [214] * 7
    assert not {*first} & {*np.concatenate([np.r_[part] for part in split(LABELS, "--validate", **own)])}
    assert side_of(split(LABELS, "--pool", **own), "test") != side_of(split(LABELS, "--pool --seed 1", **own), "test")


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_is_scored_on_its_own_distribution(kind):
    parts = split(LABELS, f"--split {kind}")
    train, test = (label_counts(LABELS, parts, side) for side in (0, 1))
    assert np.abs(test - train / 3).max() <= 1 and not test[train == 0].any()


def test_test_labels_have_no_say_in_who_trains_on_what():
    test = np.arange(6000) % 5 == 0
    a, b = (split(y, "", test=test) for y in (LABELS, np.where(test, LABELS[::-1] // 2, LABELS)))
    assert all(np.array_equal(ours.train, theirs.train) for ours, theirs in zip(a, b, strict=True))


def test_too_many_clients_are_refused_with_the_most_that_would_do(tiny):
    assert "allow 50" in refusal("fedavg --clients 51", *tiny)
    assert min(launch("fedavg --clients 50 --rounds 1", *tiny).metrics[0]["total"]) == 1


@pytest.mark.parametrize("seed", range(5))
def test_smaller_beta_gives_more_skew(seed):
    counts = [label_counts(LABELS, split(LABELS, f"--beta {beta} --seed {seed}")) for beta in (0.01, 0.3, 3, 1e5)]
    commonest = [count.max(1).sum() / count.sum() for count in counts]
    assert commonest == sorted(commonest, reverse=True) and commonest[0] > 0.5 and commonest[-1] < 0.11


def test_class_shares_have_the_dirichlet_variance():
    y = np.repeat(np.arange(400), 200)
    shares = label_counts(y, split(y, "--beta 0.5 --clients 5")) / 200
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * 0.5 + 1), rel=0.1)


@pytest.mark.parametrize("clients, least", [(20, 40), (100, 11), (1000, 2), (1500, 2)])
def test_small_clients_are_topped_up(clients, least, capsys):
    assert min(len(part.train) for part in split(LABELS, f"--beta 0.0001 --clients {clients}")) == least
    assert f"topped up to {least}" in capsys.readouterr().out


@pytest.mark.parametrize("clients, each", [(20, 2), (5, 2), (7, 3), (10, 1), (3, 10), (1000, 2)])
def test_pathological_gives_exactly_the_classes_asked_for(clients, each):
    for seed in range(3):
        flags = f"--split pathological --clients {clients} --classes-per-client {each} --seed {seed}"
        counts = label_counts(LABELS, split(LABELS, flags))
        assert ((counts > 0).sum(1) == each).all() and (counts.sum(0) == 600).all()
        assert clients * each == 10 or len(set(counts.sum(1))) > 1


def test_quantity_skews_sizes_and_not_labels():
    counts = label_counts(LABELS, split(LABELS, "--split quantity --beta 0.5"))
    sizes = counts.sum(1)
    assert sizes.max() > 10 * sizes.min() and counts[sizes.argmax()].max() < 0.15 * sizes.max()


def test_the_seed_decides_the_split():
    a, b, c = (label_counts(LABELS, split(LABELS, f"--seed {seed}")) for seed in (1, 1, 2))
    assert np.array_equal(a, b) and not np.array_equal(a, c)


def test_validation_is_a_fifth_of_the_training_data():
    for whole, held, both in zip(*(split(LABELS, flag) for flag in ("", "--validate", "--keep-best")), strict=True):
        assert sorted([*held.train, *held.test]) == list(whole.train)
        assert abs(len(held.test) - len(whole.train) / 5) <= 0.5
        assert all(map(np.array_equal, both, (held.train, whole.test, held.test), strict=True))


@pytest.mark.parametrize("flags", ["", "--split given"])
def test_the_datas_own_validation_samples_are_scored_or_else_trained_on(flags):
    i = np.arange(6000)
    own = {"test": i % 5 == 0, "validation": i % 5 == 1, "client": i % 7}
    held = split(LABELS, f"{flags} --validate", **own)
    assert side_of(held, "test") == list(i[i % 5 == 1]) and side_of(held, "train") == list(i[i % 5 > 1])
    assert side_of(split(LABELS, flags, **own), "train") == list(i[i % 5 > 0])


@pytest.mark.parametrize("flags", [*(f"--split {kind}" for kind in KINDS), "--split given", "--pool"])
def test_a_group_stays_on_one_side_and_with_one_simulated_client(flags):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        _, first, ids = np.unique(rng.integers(900, size=6000), return_index=True, return_inverse=True)
        y = rng.integers(10, size=6000)  # a group may hold several classes, and lie at several sites
        parts = split(y, f"{flags} --keep-best --seed {seed}", group=first[ids], client=rng.integers(4, size=6000))
        places = [side_of(parts, name) for name in ("train", "test", "validation")]
        places = places if "given" in flags else [side for part in parts for side in part]
        assert sum(len(set(ids[samples])) for samples in places) == len(first)
        assert sum(map(len, places)) == 6000


def test_noise_grows_with_the_client(tiny):
    runs = [make_run(*tiny, "--split", "iid", "--noise", noise) for noise in (0, 0.2)]
    clean, noisy = (run.clients for run in runs)
    for i, (a, b) in enumerate(zip(clean, noisy, strict=True)):
        for difference in b.x - a.x, held_out(runs[1], b)[0] - held_out(runs[0], a)[0]:
            assert float(difference.std()) / 2 == pytest.approx(0.2 * i / 4, rel=0.05)


def test_an_epoch_is_a_fresh_shuffle_in_full_batches(tiny):
    run = make_run(*tiny)

    def draw(n=21, client=0, round=1, stream="main"):
        run.schedule.round = round
        return [
            rows.tolist() for (rows,) in run.clients[client].batches(2, stream, [torch.arange(n).to(run.args.device)])
        ]

    first = draw()
    assert [len(batch) for batch in first] == [8] * 4 and first[:2] != first[2:]
    assert len({*first[0], *first[1]}) == len({*first[2], *first[3]}) == 16
    assert first == draw() and first not in (draw(client=1), draw(round=2), draw(stream="head"))
    assert [sorted(batch) for batch in draw(n=3)] == [[0, 1, 2]] * 2


def test_selection_is_a_fresh_draw_without_replacement(tiny):
    run, drawn = make_run(*tiny), set()
    for run.schedule.round in range(1, 100):
        drawn.add(frozenset(client.id for client in run.select()))
    assert len(drawn) == 10 and {len(ids) for ids in drawn} == {3}
