"""The site's settings make a broken link fail `make docs`. Each case builds a site of two pages with them."""

import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
GOOD_LINKS = "[Top](#a-page), [the index](index.md#index) and [a file](../example.py)."


def build(folder, text):
    (folder / "example.py").write_text("")
    (folder / "docs").mkdir()
    (folder / "docs" / "index.md").write_text("# Index\n\n- [A page](page.md)\n")
    (folder / "docs" / "page.md").write_text(f"# A page\n\n{text}\n")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "-c", DOCS, "docs", "site"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_good_links_pass(tmp_path):
    built = build(tmp_path, GOOD_LINKS)
    assert (built.returncode, built.stderr) == (0, "")


def test_each_kind_of_broken_link_fails(tmp_path):
    targets = ["no-page.md", "#no-anchor-here", "index.md#no-anchor-there", "../no-file.py"]
    built = build(tmp_path, " ".join(f"[Link]({target})" for target in targets))
    assert built.returncode == 1
    warnings = built.stderr.splitlines()
    for target in targets:
        assert any("WARNING" in line and target.rpartition("#")[2] in line for line in warnings), target
