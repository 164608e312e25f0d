"""Every call that a released jdnn took still binds the same arguments to the same names."""

import inspect
import operator
import pathlib

import pytest

import jdnn

LINES = (pathlib.Path(__file__).parent / "files/signatures.txt").read_text().splitlines()
RELEASED = dict(line.removesuffix(")").split("(", 1) for line in LINES)


def outline(parameters):
    return [(p.name, p.kind, repr(p.default)) for p in parameters]


@pytest.mark.parametrize("name", RELEASED)
def test_names_arguments_and_defaults_stay(name):
    assert name.split(".")[0] in jdnn.__all__
    before = inspect.signature(eval(f"lambda {RELEASED[name]}: None")).parameters
    now = inspect.signature(operator.attrgetter(name)(jdnn)).parameters
    assert set(outline(before.values())) <= set(outline(now.values()))
    positional = [key for key, p in before.items() if p.kind != p.KEYWORD_ONLY]
    assert list(now)[: len(positional)] == positional
    assert not [key for key, p in now.items() if key not in before and p.default is p.empty]
