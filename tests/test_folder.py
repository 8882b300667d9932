"""A run's identity, its end, and what may be kept in its state."""

import itertools
import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import common
from fedmto_support.folder import records, run_folder
from helpers import contents, edited, launch, make_run, predictions, refusal, saved_models, scores, table
from tools import report

PARSE = "    args = parser.parse_args(argv)\n"
RETURN = "    return run.outcome()\n"
HALVED = "    run.evaluate(lambda client: state.w / 2{})\n"


@pytest.fixture
def flags(tiny):
    return [*tiny, "--device", "cpu", "--out", "runs/a"]


def state_of(folder):
    config = records.read_config(Path(folder))
    return records.state_of(Path(folder), config, common.read_metrics(folder) if config else [])


@pytest.mark.parametrize("name", ["groups", "shape", "floor", "format", "data", "code"])
def test_a_scripts_own_flag_is_stored_and_compared_whatever_its_name(name, flags):
    main = edited("fedavg", PARSE, f'    parser.add_argument("--{name}", type=int)\n{PARSE}')
    assert main([*flags, f"--{name}", 7]).config[name] == 7
    assert json.loads(Path("runs/a/config.json").read_text())["settings"][name] == 7
    with pytest.raises(SystemExit, match=f"was run with --{name} 7"):
        main([*flags, f"--{name}", 8])


def test_a_changed_partition_is_refused_even_with_the_same_counts(flags, monkeypatch):
    launch("fedavg --rounds 1", *flags)
    hand_out = common.hand_out
    monkeypatch.setattr(common, "hand_out", lambda y, amounts, rng: hand_out(y[::-1], amounts, rng)[::-1])
    assert "another partition" in refusal("fedavg --mix-code", *flags)


@pytest.mark.parametrize("file", ["helper.py", "parts/deep.py"])
def test_a_module_that_the_script_imports_is_a_part_of_its_code(file, flags, monkeypatch):
    Path("parts").mkdir()
    for name, text in {
        "helper.py": "import parts\n",
        "parts/__init__.py": "from . import deep\n",
        "parts/deep.py": "",
    }.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    main = edited("fedavg", "import common\n", "import common\nimport helper\n")
    main([*flags, "--rounds", 1])
    Path(file).write_text(Path(file).read_text() + "SCALE = 2\n")
    with pytest.raises(SystemExit, match="a module that it imports"):
        main(flags)


def test_numpy_values_outlast_a_stop_and_a_tensor_is_an_extra_figure(flags):
    def counting(rounds):
        run = make_run(*flags, "--rounds", rounds)
        state = run.state(total=np.float32(0), seen=defaultdict(list), counts=np.zeros(2, int))
        for number in run.rounds():
            state.total += np.float32(0.1)
            state.seen[np.int64(number)].append(np.float64(number))
            state.counts += 1
            run.evaluate(lambda _: run.net.initial(), extra={"total": state.total, "ones": torch.ones(3).sum()})
        return state

    counting(1)
    state = counting(2)
    assert type(state.total) is np.float32 and state.seen == {1: [1], 2: [2]} and state.counts.tolist() == [2, 2]
    assert scores("runs/a")[-1]["extra"] == {"total": float(2 * np.float32(0.1)), "ones": 3}


def test_what_cannot_be_kept_is_named(flags):
    with pytest.raises(SystemExit, match="state.odd holds a range"):
        edited("fedavg", "w=net.initial()", "w=net.initial(), odd=range(3)")(flags)
    with pytest.raises(SystemExit, match="'norms'.* one number"):
        edited("fedavg", "client: state.w", "client: state.w, extra={'norms': state.w}")([*flags, "--out", "b"])


@pytest.mark.parametrize("first", [0, 1], ids=["new", "extended"])
@pytest.mark.parametrize("seconds", [0, 30], ids=["every round", "at the end"])
def test_a_run_that_is_stopped_at_any_write_is_completed_by_the_same_command(first, seconds, flags, monkeypatch):
    monkeypatch.setattr(run_folder, "CHECKPOINT_SECONDS", seconds)
    command = "fedavg --save-models --rounds 3 --out"
    launch(f"{command} whole", *flags)
    for stop in itertools.count():
        folder, calls = Path(f"run{stop}"), itertools.count()
        if first:
            launch(f"{command} {folder} --rounds {first}", *flags)

        def stopping(function, calls=calls, stop=stop):
            def call(*args):
                function(*args)
                if next(calls) == stop:
                    raise KeyboardInterrupt

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", stopping(os.fsync))
            patch.setattr(Path, "replace", stopping(Path.replace))
            try:
                launch(f"{command} {folder}", *flags)
                break
            except KeyboardInterrupt:
                pass
        if state_of(folder) is records.State.FINISHED:
            assert {"checkpoint.pt", "models.pt", "predictions.csv"} <= set(os.listdir(folder))
        if (folder / "predictions.csv").exists() and len(scores(folder)) > first:
            assert predictions(folder) == predictions("whole")  # never those of the earlier end
        stored = state_of(folder) is not records.State.FREE
        launch(f"{command.replace('--save-models', '') if stored else command} {folder}", *flags)
        assert scores(folder) == scores("whole") and predictions(folder) == predictions("whole")
        assert (folder / "source.py").exists()
        torch.testing.assert_close(saved_models(folder), saved_models("whole"), rtol=0, atol=0)
    assert stop >= 12


def test_cut_predictions_are_named_and_made_again(flags):
    launch("fedavg", *flags)
    whole = Path("runs/a/predictions.csv").read_bytes()
    for length in 0, len(whole) // 2, len(whole) - 4:
        Path("runs/a/predictions.csv").write_bytes(whole[:length])
        assert "predictions.csv is damaged" in refusal("fedavg", *flags)
    Path("runs/a/predictions.csv").unlink()
    launch("fedavg", *flags)
    assert Path("runs/a/predictions.csv").read_bytes() == whole


def test_a_named_score_after_the_last_round_stands_beside_the_result(flags, no_figures):
    row = edited("fedavg", RETURN, HALVED.format(', name="tuned"') + RETURN)(flags).metrics[-1]
    assert row == common.read_metrics("runs/a")[-1] and row["also"]["tuned"]["loss"] != row["loss"]
    report.main(["runs"])
    assert table("also-1")[1][1] == f"{row['also']['tuned']['accuracy']:.2f}"


def test_a_score_after_the_last_round_is_the_result_also_on_resuming(flags, no_figures, monkeypatch):
    main = edited("fedavg", RETURN, HALVED.format("") + RETURN)
    plain = launch("fedavg --out plain", *flags).metrics[-1]
    row = main([*flags, "--out", "whole"]).metrics[-1]
    assert row["loss"] != plain["loss"] == row["also"]["last round"]["loss"]
    assert sum(own["label"] == own["predicted"] for own in predictions("whole")) == sum(row["correct"])

    main([*flags, "--rounds", 2])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_folder.RunFolder, "amend", lambda *_: 1 / 0)
        main(flags)
    main(flags)
    assert scores("runs/a") == scores("whole") and predictions("runs/a") == predictions("whole")
    Path("runs/a/checkpoint.pt").unlink()
    before = contents("runs/a")
    assert main(flags).metrics[-1]["loss"] == row["loss"] and contents("runs/a") == before
    report.main(["runs"])
    assert table("final")[1][1] == f"{row['accuracy']:.2f}"


@pytest.mark.parametrize(
    "old, new, told",
    [
        ("    for _ in run.rounds():\n", HALVED.format("") + "    for _ in run.rounds():\n", "before the first round"),
        (RETURN, "        break\n" + HALVED.format("") + RETURN, "left in round 1"),
        (RETURN, 2 * HALVED.format("") + RETURN, "scored twice"),
    ],
)
def test_a_score_that_cannot_be_recorded_is_refused(old, new, told, flags):
    with pytest.raises(SystemExit, match=told):
        edited("fedavg", old, new)(flags)


def test_read_metrics_says_when_a_folder_is_no_run():
    for folder, told in ("gone", "does not exist"), (".", "is not a run folder"):
        with pytest.raises(common.Refusal, match=told):
            common.read_metrics(folder)


def test_keep_best_is_not_won_by_ignoring_a_rare_class_and_a_tie_goes_to_the_later_round():
    y = (np.arange(400) % 20 == 0).astype(int)
    np.savez("rare.npz", x=np.c_[y, np.arange(400)], y=y)
    run = make_run("--dataset", "rare.npz", "--clients", 1, "--keep-best", "--rounds", 4, "--device", "cpu")
    [(_, labels)] = run._validation_sets
    eager = labels.clone()
    eager[(labels == 0).nonzero()[:8]] = 1  # it finds the rare class, at a cost in accuracy
    for number in run.rounds():
        answers = eager if number in (2, 3) else 0 * labels
        run.evaluate(
            lambda _: run.net.initial(), lambda _, logits, z, a=answers: a if len(z) == len(a) else z[:, 0].long()
        )
    rows = run.outcome().metrics
    assert rows[0]["validation"]["accuracy"] > rows[1]["validation"]["accuracy"] and rows[-1]["best_round"] == 3
