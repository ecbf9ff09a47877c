"""Every example, and every Python block in the docs, is run."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import a2al
import benchmarks.core
from tests.api.test_public_api import PUBLIC
from tests.support.agents import local_node, open_agent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs" / "llms.txt", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial"
NOT_FOR_DRIVERS = r"(anyio|asyncio|trio|tests)\b"
PRINTED = {
    "quickstart.py": r"\w{42} says: Hello, \w{42}\n",
    "fastapi_service.py": r"\['HELLO', 'WORLD'\]\n\['1', '2', '3'\]\n",
    "planner.py": r"primes below 30: 10 of them, the last 29\nprimes below 'many': dead\n"
    r"primes below 1000: expired\nprimes below 2000: cancelled\n",
    "team.py": r"chapter1.txt by ada: IT WAS A BRIGHT DAY\nchapter2.txt by ben: THE CLOCKS WERE STRIKING\n",
    "own_transport.py": r"Hello, \w{42}\nchat: hi\nroom: ready\n",
    "subprocess_agent.py": r"SHOUT\n",
    "blocking_script.py": r"Hello, \w{42}\nGOOD MORNING\n",
    "tunnel.py": r"tunnel\n",
    "virtual_time.py": r"PeerUnreachable\nback again\n",
    "by_hand.py": r"found B at \('192.0.2.2', 4121\)\nb'hello' from A: True\n",
    "core_with_select.py": r"found the agent at \('127.0.0.1', \d+\)\nits service says: 200 Hello, \w{42}\n"
    r"its room 'Plans' says: Here is the plan\nplan.txt is verified: 100000 bytes\n"
    r"the node has our entry: Got it, thanks\n",
    "classic_httpx.py": r"Hello, \w{42}\nAccessDenied\n",
    "mcp_server.py": r"2026-07-28: Hello, (\w{42})\n2025-11-25: Hello, \1\n",
    "tasks_seller.py": r"(?s)A seller of four checks.*",
    "tasks_buyer.py": r"([\w.]+: (\w+ pass, ){6,7}\w+ pass\n){5}ledger: chain pass\n",
    "coalition.py": r"gather\n(\w+'s owner approves: Commit to '.*'\n){5}live\n"
    r"budget by Ben\ndraft by Cy\nlist by Ben\nplace by Ada\nschedule by Ada\n",
    "a2a_agent.py": r"HELLO for \w{42}\n",
}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def is_program(block):
    return bool(re.search(r"^(asyncio|a2al\.testing)\.run\(", block, re.MULTILINE))


def is_test_file(block):
    return "def test_" in block


def is_snippet(block):
    return not is_program(block) and not is_test_file(block)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run(source, folder, *arguments):
    """The one warning allowed is that of a simulated node which a program has cut off."""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", source, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, re.sub("No seed of .'198.18.*\n", "", done.stderr)) == (0, "")
    return done.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(path, tmp_path):
    assert re.fullmatch(
        PRINTED[path.name], run(f"import runpy; runpy.run_path({str(path)!r}, None, '__main__')", tmp_path)
    )


def test_the_examples_transport_is_under_fifty_lines():
    source = (ROOT / "examples" / "own_transport.py").read_text(encoding="utf-8")
    [transport] = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert transport.end_lineno < 50


def private_or_async(source):
    """What a program uses that a driver of the core must not: private names, async code, and test helpers."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                found += [one.name for one in names if re.match(f"{NOT_FOR_DRIVERS}|a2al\\.", one.name)]
            case ast.ImportFrom(module, names):
                paths = [f"{module}.{one.name}" for one in names]
                found += [path for path in paths if not may_import(path)]
            case ast.AsyncFunctionDef(name):
                found.append(name)
            case ast.Attribute(attr=name) if name.startswith("_"):
                found.append(name)
    return found


def may_import(path):
    module, _, name = path.rpartition(".")
    if not path.startswith("a2al."):
        return not re.match(NOT_FOR_DRIVERS, path)
    return path in PUBLIC or (module in PUBLIC and name in importlib.import_module(module).__all__)


@pytest.mark.parametrize(
    "name",
    ["examples/by_hand.py", "examples/core_with_select.py", "benchmarks/core.py", "docs/how-to/core.md"],
)
def test_a_driver_of_the_core_uses_public_names_and_nothing_async(name):
    path = ROOT / name
    source = "".join(blocks(path)) if path.suffix == ".md" else path.read_text(encoding="utf-8")
    assert private_or_async(source) == []


@pytest.mark.parametrize(
    "source",
    [
        "import anyio",
        "from trio import run",
        "from tests.support.link import Link",
        "import a2al.core.dht.machine",
        "from a2al.core.dht import machine",
        "from a2al.core.dht.machine import Dht",
        "endpoint._due",
        "async def main(): pass",
    ],
)
def test_a_private_name_or_async_code_is_noticed(source):
    assert private_or_async(source)


def test_only_the_other_side_of_the_select_example_uses_a_node():
    tree = ast.parse((ROOT / "examples" / "core_with_select.py").read_text(encoding="utf-8"))
    definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert [node.name for node in definitions if "blocking." in ast.unparse(node)] == ["greeter", "main"]


def test_the_benchmark_of_the_core_runs(monkeypatch):
    monkeypatch.setattr(benchmarks.core, "rate", lambda step: step())
    assert all(benchmarks.core.one_round().values())


def test_the_readmes_program_and_the_testing_pages(tmp_path):
    programs = [b for page in PAGES if page.parent != TUTORIAL for b in blocks(page) if is_program(b)]
    assert len(programs) >= 2
    for program in programs:
        assert run(program, tmp_path)


@pytest.mark.sealed
def test_the_manuals_test_files_pass_under_pytest(tmp_path, monkeypatch):
    files = [block for page in PAGES for block in blocks(page) if is_test_file(block)]
    for number, source in enumerate(files):
        (tmp_path / f"test_{number}.py").write_text(source, encoding="utf-8")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    program = "import sys, pytest; sys.exit(pytest.main())"
    options = "-p anyio.pytest_plugin -p pytest_asyncio.plugin -o asyncio_default_fixture_loop_scope=function"
    assert "5 passed" in run(program, tmp_path, *options.split())


@pytest.mark.sealed
def test_the_quickstarts_two_programs(tmp_path):
    server, client = blocks(TUTORIAL / "quickstart.md")
    with subprocess.Popen(
        [sys.executable, "-u", "-c", server], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            assert run(client, tmp_path) == run(client, tmp_path) != ""
        finally:
            process.kill()


@pytest.mark.sealed
def test_the_tutorial_on_messages(tmp_path):
    seed, worker, send, collect = blocks(TUTORIAL / "first-messages.md")
    with subprocess.Popen(
        [sys.executable, "-u", "-c", seed], cwd=tmp_path, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            [aid] = run(worker, tmp_path).split()
            assert run(send, tmp_path, aid) == "stored\n"
            assert run(worker, tmp_path) == f"{aid}\nWorking on: water the plants\n"
            assert run(collect, tmp_path) == "WATER THE PLANTS\n"
        finally:
            process.kill()


@pytest.mark.anyio
@pytest.mark.sealed
@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_snippet, blocks(page)))], ids=name_of)
async def test_a_pages_snippets_in_order(page, tmp_path, monkeypatch):
    """Snippets have an open `node`, its agent `me`, and the AID of a `peer` that serves anyone."""
    monkeypatch.chdir(tmp_path)
    async with local_node() as far, local_node("data", bootstrap=far.address) as node:
        names = {"a2al": a2al, "anyio": anyio, "node": node, "me": await node.agent("me")}
        names["peer"] = (await open_agent(far)).aid
        for block in blocks(page):
            if is_snippet(block):
                result = eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
                if inspect.isawaitable(result):
                    await result


@pytest.mark.parametrize("page", [*PAGES, ROOT / "SECURITY.md", ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    """`make docs` checks the site. This checks the pages as they are read in the repository."""
    prose = re.sub(r"```.*?```|`[^`\n]+`(?!\])", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / name if name else page).exists(), name
        assert not anchor or anchor in anchors(target), (name, anchor)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
