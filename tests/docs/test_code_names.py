"""The pages for contributors name only paths and code that exist, so a move or a rename cannot outdate them.

Everything in single backticks is checked that looks like a path, a `Class`, a `CONSTANT`, a `plain_function`,
or a member of a class or module. The source is parsed and not imported, so private names count too.
"""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["docs/contributing.md", "docs/explanation/design.md"]
SOURCES = ["a2al", "docs/_ext", "tests/api", "tests/docs", "tests/support"]

PATH = r"[\w.]*(/[\w.]*)+|\w+\.(py|md)"
NAME = r"[A-Z]\w*|\w*_\w+"  # a lone word in lower case may be a command or a marker
MEMBER = r"\w+\.\w+"


def defined_in(body):
    """The names that the statements of a module or a class define."""
    for node in body:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def assigned_attributes(kind):
    for node in ast.walk(kind):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


@cache
def members():
    """What each package, module and class defines, by its unqualified name."""
    found = defaultdict(set)
    for folder in SOURCES:
        for path in (ROOT / folder).rglob("*.py"):
            body = ast.parse(path.read_text(encoding="utf-8")).body
            found[path.parent.parent.name].add(path.parent.name)
            found[path.stem].update(defined_in(body))
            for node in body:
                if isinstance(node, ast.ClassDef):
                    found[node.name].update(defined_in(node.body), assigned_attributes(node))
    return dict(found)


def is_stale(span):
    """Whether a span of code names something that the repository lacks."""
    if " " in span:  # a command, whose paths are checked unless they hold a placeholder
        return any(is_stale(word) for word in span.split() if word.startswith("tests/"))
    if re.fullmatch(PATH, span):
        return not (ROOT / span).exists() and not (ROOT / "a2al" / span).exists()
    if re.fullmatch(MEMBER, span):
        owner, name = span.split(".")
        return name not in members().get(owner, ())
    if re.fullmatch(NAME, span):
        return not any(span in names for names in members().values())
    return False


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_and_names_on_a_page_exist(page):
    prose = re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    spans = re.findall(r"`([^`]+)`", prose)
    assert spans
    assert [span for span in spans if is_stale(span)] == []


@pytest.mark.parametrize(
    "span", ["core/gone.py", "pytest tests/gone", "Gone", "GONE_S", "is_gone", "Agent.gone", "gone.decide"]
)
def test_a_stale_name_is_noticed(span):
    assert is_stale(span)
