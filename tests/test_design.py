"""The layout that docs/design.md describes."""

import ast

import pytest

from helpers import ROOT, SCRIPTS

MODULES = {script.rpartition(".")[2] for script in SCRIPTS} | {"extras", "tools"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_neither_the_package_nor_another_script(script):
    names = set(imported(ROOT / f"{script.replace('.', '/')}.py"))
    assert "common" in names and not names & {"fedmto_support", *MODULES}


def test_shared_code_imports_nothing_above_it():
    files = list(ROOT.glob("fedmto_support/**/*.py"))
    assert files and not {name for file in files for name in imported(file)} & {"common", *MODULES}
    assert not set(imported(ROOT / "common.py")) & MODULES
