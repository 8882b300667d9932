"""The layout that docs/design.md describes."""

import ast
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from helpers import NINE, ROOT, SCRIPTS, launch
from test_smoke import write_made_up_mnist

MODULES = {script.rpartition(".")[2] for script in SCRIPTS} | {"extras", "tools"}
LAYER = sorted(ROOT.glob("fedmto_support/**/*.py"))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_neither_the_layer_nor_another_script(script):
    names = set(imported(ROOT / f"{script.replace('.', '/')}.py"))
    assert "common" in names and not names & {"fedmto_support", *MODULES}


def test_shared_code_imports_nothing_above_it():
    assert LAYER and not {name for file in LAYER for name in imported(file)} & {"common", *MODULES}
    assert not set(imported(ROOT / "common.py")) & MODULES


def test_common_reaches_the_layer_in_one_section():
    sections = re.split(r"^# -+ ", (ROOT / "common.py").read_text(), flags=re.MULTILINE)
    assert [text.split("\n")[0] for text in sections if re.search(r"\blayer\.\w", text)] == ["the door"]


def test_the_layer_stands_on_four_levels():
    @cache
    def level(path):
        below = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                below += [Path(f"{base}.py"), *(base / f"{alias.name}.py" for alias in node.names)]
        return 1 + max((level(file) for file in below if file.exists()), default=0)

    assert max(map(level, LAYER)) == 4


ALONE = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import common, importlib, json
assert common.layer is None
for command in sys.argv[1:]:
    script, flags = command.split(" ", 1)
    try:
        rows = importlib.import_module(script).main(flags).metrics
        print("RESULT", [(row["accuracy"], row["loss"]) for row in rows])
    except common.Refusal as error:
        print("RESULT", error)
"""


def test_common_and_a_script_alone_print_the_scores_of_the_full_checkout():
    write_made_up_mnist(Path("alone/data/MNIST/raw"))
    shutil.copytree("alone/data", "data")
    for name in "common", *NINE:
        shutil.copy(ROOT / f"{name}.py", "alone")
    flags = "--dataset mnist --model small --clients 5 --rounds 2 --fraction 0.6 --device cpu"
    options = ["--split dirichlet --augment", "--split pathological --keep-best", "--split iid --noise 0.1"]
    options += ["--split quantity --pool --new-clients 1"]
    commands = [f"{script} {flags} {options[i % 4]}" for i, script in enumerate(NINE)]
    commands[NINE.index("perfedavg")] += " --adapt-steps 2"
    lacking = ["fedavg --rounds 1", f"fedavg {flags} --out run", f"fedavg {flags} --pretrained any"]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    out = subprocess.check_output([sys.executable, "-c", ALONE, *commands, *lacking], cwd="alone", env=env, text=True)

    results = re.findall("^RESULT (.*)", out, re.MULTILINE)
    expected = [str([(row["accuracy"], row["loss"]) for row in launch(command).metrics]) for command in commands]
    assert results[:9] == expected and not Path("alone/runs").exists()
    for line, flag in zip(results[9:], ["--dataset sample", "--out", "--pretrained"], strict=True):
        assert line.startswith(f"error: {flag} needs the folder fedmto_support/")
