"""A Sphinx extension that lets the pages stay plain Markdown, with no directives in them.

The site's navigation is made from the links in index.md, so there is one list of pages. A page that
the index does not link to fails the build.
"""

import re

from sphinx.application import Sphinx


def add_navigation(app: Sphinx, docname: str, source: list[str]) -> None:
    """Give an index a hidden toctree for each of its sections, with the pages that its list links to."""
    if docname.rpartition("/")[2] != "index":
        return
    for section in re.split(r"^(?=## )", source[0], flags=re.MULTILINE):
        pages = re.findall(r"^- \[[^]]+\]\(([\w/.-]+)\.(?:md|rst)\)", section, re.MULTILINE)
        if not pages:
            continue
        lines = ["", "```{toctree}", ":hidden:"]
        if heading := re.match(r"## (.*)", section):
            lines.append(f":caption: {heading[1]}")
        source[0] += "\n".join([*lines, "", *pages, "```", ""])


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", add_navigation)
    return {"parallel_read_safe": True}
