"""What a program can be written against: names with their arguments, and flags with their defaults."""

import argparse
import ast
import importlib
import inspect
from pathlib import Path
from unittest import mock


def arguments(function):
    """[name, kind, whether it may be left out] for each parameter."""
    return [[p.name, p.kind.name, p.default is not p.empty] for p in inspect.signature(function).parameters.values()]


def defined_in(module):
    """The public names that a module's source defines, with the arguments of its functions and methods."""
    found = {}
    for node in ast.parse(Path(module.__file__).read_text("utf-8")).body:
        if isinstance(node, ast.Assign):
            found[node.targets[0].id] = None
        elif isinstance(node, ast.AnnAssign):
            found[node.target.id] = None
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = arguments(getattr(module, node.name))
        elif isinstance(node, ast.ClassDef):
            cls = getattr(module, node.name)
            found[node.name] = None if module.__name__ == "common" and node.name == "WideLinear" else arguments(cls)
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                    value = getattr(cls, method.name)
                    found[f"{node.name}.{method.name}"] = arguments(value) if callable(value) else None
    return found


def flags_of(command):
    """Each flag of a command, with its default and its choices."""
    parsers = []

    def stop(parser, *_, **__):
        parsers.append(parser)
        raise StopIteration

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), mock.patch("sys.argv", [command]):
        try:
            importlib.import_module(command).main()
        except StopIteration:
            pass
    actions = [action for action in parsers[0]._actions if action.dest not in ("help", "device")]
    return {(a.option_strings or [a.dest])[0]: [a.default, list(a.choices or [])] for a in actions}
