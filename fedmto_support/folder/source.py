"""The code that a run depends on."""

import ast
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..digests import fingerprint


def describe(script: Path, common: Path) -> dict[str, Any]:
    """Comments and docstrings do not count, and a script that is no file has no code."""
    outlines = ", ".join(map(outline_of, sources(script, common)))
    versions = {
        "python": sys.version.split()[0],
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
    return {"source_fingerprint": fingerprint(f"[{outlines}]".encode()), "versions": versions}


def sources(script: Path, common: Path) -> Iterator[bytes]:
    """common.py, the script, and all that it imports from beside either or from PYTHONPATH."""
    yield common.read_bytes()
    roots = [script.resolve().parent, common.parent]
    roots += [Path(root) for root in os.environ.get("PYTHONPATH", "").split(os.pathsep) if root]
    roots = [root for root in roots if root.name not in ("site-packages", "dist-packages")]
    files = [script.resolve()] if script.is_file() else []
    for file in files:  # which grows as imports are found
        source = file.read_bytes()
        yield source
        for imported in imported_files(ast.parse(source), file, roots):
            if imported not in files and imported != common.resolve():
                files.append(imported)


def imported_files(tree: ast.Module, file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from files_of(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents)[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from files_of(f"{node.module or ''}.{alias.name}".lstrip("."), places)


def files_of(module: str, roots: list[Path]) -> Iterator[Path]:
    """For a.b, those of a and of a.b, under the first root that has each."""
    parts = module.split(".")
    if parts[0] == "fedmto_support":  # whose effect the data's fingerprints cover
        return
    for depth in range(1, len(parts) + 1):
        paths = [root.joinpath(*parts[:depth]) for root in roots]
        files = [file for path in paths for file in (path / "__init__.py", Path(f"{path}.py"))]
        yield from [file.resolve() for file in files if file.is_file()][:1]


@cache  # common.py's takes as long as a short run, of which a sweep has many
def outline_of(source: bytes) -> str:
    return ascii(outline(ast.parse(source)))


def outline(node: Any) -> Any:
    """A syntax tree without its docstrings, and without the empty fields of newer Pythons."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = ((key, value) for key, value in ast.iter_fields(node) if value not in (None, []))
        return [type(node).__name__, {key: outline(value) for key, value in fields}]
    return node


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
