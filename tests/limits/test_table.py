"""Each limit on the page of limits is shown by a test."""

import importlib
import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_the_rows_and_the_marks_agree():
    page = (TESTS.parent / "docs" / "reference" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^- \*\*(.+?)\*\*:", page, re.MULTILINE)
    paths = TESTS.glob("*/test_*.py")
    modules = [importlib.import_module(f"tests.{path.parent.name}.{path.stem}") for path in paths]
    tests = [value for module in modules for name, value in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "limit"]
    assert sorted(rows) == sorted({row for mark in marks for row in mark.args})
