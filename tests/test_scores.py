"""The majority class, balanced accuracy, --keep-best, predictions.csv and a second score."""

import numpy as np
import pytest
import torch

import common
from helpers import launch, make_run, predictions, record, refusal, save, scores
from tools import predict


def test_noise_with_one_common_class_shows_as_the_floor(capsys):
    y, hundred = np.tile(np.repeat([0, 1, 2], [94, 3, 3]), 4), np.arange(400) // 100
    x = np.random.default_rng(0).integers(0, 256, (400, 16, 16), np.uint8)
    np.savez("noise.npz", x=x, y=y, client=hundred // 2, test=hundred % 2 == 1)
    [row], config, _ = launch("fedavg --dataset noise.npz --model small --rounds 1")
    assert [row["accuracy"], config["floor"], row["balanced"]] == pytest.approx([94, 94, 100 / 3])
    assert "majority 94.00" in (out := capsys.readouterr().out) and "best" not in out


def test_the_floor_is_by_training_classes_and_each_site_is_named_with_what_it_lacks(arrays, capsys):
    y = np.array([0, 0, 1, 1, 1, 1, 0] + [1, 1, 0, 1, 1])
    test = np.array([0, 0, 0, 1, 1, 1, 1] + [0, 0, 0, 1, 1])
    np.savez("a.npz", x=arrays["x"][:12], y=y, test=test, client=["west"] * 7 + ["north"] * 5, classes=["up", "down"])
    assert launch("fedavg --dataset a.npz --model small --rounds 1").config["floor"] == 50
    north, west = (line for line in capsys.readouterr().out.splitlines() if line.startswith("client "))
    assert "north" in north and "majority class 100.00; none of up" in north and west.endswith("majority class 25.00")


@pytest.mark.parametrize("script", ["fedper", "fedproto"])
def test_predictions_add_up_to_the_metrics(script, tiny, arrays):
    *_, row = launch(f"{script} --out run", *tiny).metrics
    rows = predictions("run")
    assert all(int(own["label"]) == arrays["y"][int(own["image"])] for own in rows)
    right = [sum(own["label"] == own["predicted"] for own in rows if own["client"] == str(i)) for i in range(5)]
    recall = [np.mean([own["predicted"] == str(k) for own in rows if own["label"] == str(k)]) for k in range(10)]
    assert right == row["correct"] and 100 * np.mean(recall) == pytest.approx(row["balanced"])
    assert -np.mean([np.log(float(own[f"p_{own['label']}"])) for own in rows]) == pytest.approx(row["loss"], rel=1e-5)


def test_users_text_stays_text_in_predictions(arrays):
    for i in range(16):
        save(f"=set/{['@site', 'Köln, 1'][i // 8]}/{['=1+1', '-1'][i % 2]}/{i}.png", arrays["x"][i])
    launch("fedavg --dataset =set --layout client/class --model small --rounds 1 --out run")
    rows = predictions("run")
    assert {own["client"] for own in rows} == {"'@site", "Köln, 1"} and all(own["image"][:2] == "'=" for own in rows)
    assert {own["label"] for own in rows} == {"'=1+1", "-1"}


def peaked(tiny, best, *flags):
    """A method that learns until round `best`, and then answers one class."""
    run = make_run(*tiny, "--device", "cpu", "--keep-best", "--save-models", "--split", "iid", *flags)
    state = run.state(w=run.net.initial())
    for number in run.rounds():
        for client in run.clients:
            for x, y in client.batches(1):
                state.w -= 0.01 * run.net.grad(state.w, x, y)
        run.evaluate(lambda client, number=number: state.w * (number <= best))
    return run.outcome()


@pytest.mark.parametrize("best, stops, every", [(2, [], 1), (2, [2, 3], 1), (3, [3], 2)])
def test_the_result_is_the_round_that_validation_picked_even_across_resuming(best, stops, every, tiny, arrays, capsys):
    for rounds in [*stops, 4]:
        rows = peaked(tiny, best, "--rounds", rounds, "--eval-every", every, "--out", "run").metrics
    chosen = max(reversed(rows), key=lambda row: row["validation"]["balanced"])
    assert chosen["round"] == 2 and chosen["accuracy"] > rows[-1]["accuracy"] + 10
    assert f"validation   2  accuracy {chosen['accuracy']:5.2f}" in capsys.readouterr().out.splitlines()[-1]
    assert sum(own["label"] == own["predicted"] for own in predictions("run")) == sum(chosen["correct"])
    own = [own for own in predictions("run") if own["client"] == "1"]
    np.savez("own.npz", x=arrays["x"][[int(row["image"]) for row in own]])
    predict.main(["run", "--client", "1", "own.npz"])
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == [row["predicted"] for row in own]
    assert scores("run") == scores(peaked(tiny, best, "--rounds", 4, "--eval-every", every).folder)


def test_test_data_has_no_say_in_the_round_and_validation_data_none_in_training(tiny, arrays):
    (x, y), i = arrays.values(), np.arange(200)
    sides, seen = {"test": i % 4 == 0, "validation": i % 4 == 1, "client": i % 3}, {}
    for changed in None, "test", "validation":
        np.savez("a.npz", x=x, y=np.where(sides.get(changed, False), 9 - y, y), **sides)
        seen[changed] = record("fedmto --keep-best --dataset a.npz --device cpu", *tiny)
        assert torch.equal(seen[changed].scored[-1], seen[None].scored[-1])
    held = {changed: [row["validation"] for row in own.metrics] for changed, own in seen.items()}
    assert held[None] == held["test"] != held["validation"]


def test_models_cannot_be_asked_for_after_the_best_round_may_have_passed(tiny):
    launch("fedavg --keep-best --rounds 1 --out run", *tiny)
    assert "no --save-models" in refusal("fedavg --keep-best --save-models --out run", *tiny)
    assert "only one" in refusal("fedavg --keep-best --validate", *tiny)


def test_a_second_score_needs_a_name_and_then_stands_beside_the_first(tiny):
    def twice(**name):
        run = make_run(*tiny, "--rounds", 1)
        for _ in run.rounds():
            run.evaluate(lambda client: run.net.initial())
            run.evaluate(lambda client: 0 * run.net.initial(), **name)
        return run.outcome().metrics[0]

    with pytest.raises(common.Refusal, match="scored twice"):
        twice()
    row = twice(name="blank")
    assert row["also"]["blank"]["loss"] == pytest.approx(np.log(10)) != row["loss"]


def test_validating_also_scores_a_server_model_that_is_trained_whole(tiny):
    own, shared, bodies = (launch(f"{s} --validate", *tiny).metrics[-1] for s in ("fedmto", "fedavg", "fedper"))
    assert own["also"]["shared"]["loss"] == pytest.approx(shared["loss"]) and "also" not in bodies
