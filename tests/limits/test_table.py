"""Each row of the table of limits is shown by a test."""

import importlib
import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_the_rows_and_the_marks_agree():
    rows = re.findall(
        r"^\| ([^|*]+) \| [^|]+ \|$", (TESTS.parent / "docs" / "limits.md").read_text(), re.MULTILINE
    )
    paths = TESTS.glob("*/test_*.py")
    modules = [importlib.import_module(f"tests.{path.parent.name}.{path.stem}") for path in paths]
    tests = [value for module in modules for name, value in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "limit"]
    assert sorted(rows) == sorted({row for mark in marks for row in mark.args})
