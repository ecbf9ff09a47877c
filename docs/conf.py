"""How Sphinx builds this folder as a site. `make docs` runs it, and any warning fails the build."""

import gc
import sys
from pathlib import Path

import a2al

gc.set_threshold(100_000)  # at Python's own, collections take a third of the build

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS.parent), str(DOCS / "_ext")]

project = "a2al-node"
release = a2al.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "plain_pages", "public_api"]

# Headings get the anchors that GitHub gives them, so one link works in both places.
myst_heading_anchors = 4

default_role = "code"  # single backticks in a docstring
highlight_language = "text"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False
