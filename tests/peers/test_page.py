"""Every row and every note of docs/porting.md has a test. This file needs no peer."""

import ast
import pathlib

import pytest

from tests.peers.page import SECTIONS, Section


def claims(name, decorator):
    """The texts that a peer's test file passes to `section.recipes` or `section.pins`."""
    source = pathlib.Path(__file__).with_name(f"test_{name.lower()}.py").read_text()
    tests = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    calls = [call for test in tests for call in test.decorator_list if isinstance(call, ast.Call)]
    return [call.args[0].value for call in calls if ast.unparse(call.func) == decorator]


@pytest.mark.parametrize("name", SECTIONS)
def test_every_row_is_run(name):
    texts, rows = claims(name, "section.recipes"), Section(name).rows
    assert len(rows) == SECTIONS[name].count("\n|") - 2
    assert [row.text for row in rows if not any(text in row.text for text in texts)] == []


@pytest.mark.parametrize("name", SECTIONS)
def test_every_note_is_pinned(name):
    texts = claims(name, "section.pins")
    assert [note for note in Section(name).notes if not any(text in note for text in texts)] == []
