"""A Sphinx extension with one directive, `public-api`, which documents the names in a package's `__all__`.

It chooses what to show, and autodoc shows it. A public name or method with no docstring fails the
build. A method whose docstring has `:meta private:` is left out.
"""

import enum
import functools
import importlib
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

logger = logging.getLogger(__name__)

# What several packages export is described on the page of the first, and the others link to it.
PACKAGES = [
    "a2al",
    "a2al.blocking",
    "a2al.tasks",
    "a2al.coalition",
    "a2al.transports",
    "a2al.testing",
    "a2al.httpx",
    "a2al.mcp",
    "a2al.core.dht",
    "a2al.core.quic",
    "a2al.core.rooms",
    "a2al.core.objects",
    "a2al.core",
]

# Outside the core, users construct only these. They are handed all other classes, whose constructors
# are not shown.
CONSTRUCTED = {
    "a2al": "AID Node ObjectRef TurnServer WalletRequest",
    "a2al.blocking": "Node",
    "a2al.tasks": "Buyer Payments Price Seller TaskFailed Ticket Token Wallet",
    "a2al.coalition": "Charter Consent Offer OwnerKey Question",
    "a2al.transports": "StreamTransport UDPTransport",
    "a2al.testing": "Network",
    "a2al.httpx": "AgentTransport",
}
# Whoever drives the core may construct anything in it but these.
HANDED_OUT_BY_CORE = ["Connection", "Stream"]


@functools.cache
def exports(package: str) -> dict[str, Any]:
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in getattr(module, "__all__", [])}


def home_of(name: str, value: object) -> str:
    """The package on whose page an exported name is described."""
    return next(package for package in PACKAGES if exports(package).get(name) is value)


def is_exported(kind: type) -> bool:
    return any(exports(package).get(kind.__name__) is kind for package in PACKAGES)


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "a2al"


def is_class(value: object) -> bool:
    return inspect.isclass(value) and typing.get_origin(value) is None


def is_constructed(package: str, name: str, kind: type) -> bool:
    if package.startswith("a2al.core"):
        return name not in HANDED_OUT_BY_CORE and not issubclass(kind, BaseException | enum.Enum)
    return name in CONSTRUCTED.get(package, "").split()


def require_docstring(path: str, docstring: str | None) -> None:
    if not docstring:
        logger.warning("%s is public, and has no docstring", path)


def members_of(kind: type, path: str) -> list[str]:
    """The public members of a class in source order, with those that it has from private bases of ours."""
    described = re.findall(r"^ +(\w+)(?: \(.*\))?:", section(kind, "Attributes"), re.MULTILINE)
    owners = [base for base in kind.__mro__ if base is kind or (is_ours(base) and not is_exported(base))]
    names = [name for owner in owners for name in [*inspect.get_annotations(owner), *vars(owner)]]
    members = []
    for name in dict.fromkeys(names):
        if name.startswith("_") or name in described:
            continue
        member = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod):
            docstring = inspect.getdoc(getattr(kind, name))
            if not docstring and any(hasattr(base, name) for base in kind.__mro__ if not is_ours(base)):
                continue  # it implements another library's interface
            require_docstring(f"{path}.{name}", docstring)
            if ":meta private:" in (docstring or ""):
                continue
        members.append(name)
    return members


def section(kind: type, title: str) -> str:
    """The body of one Google-style section of a docstring."""
    found = re.search(rf"^{title}:\n((?: .*\n?|\n)*)", inspect.getdoc(kind) or "", re.MULTILINE)
    return found[1] if found else ""


def keep_order(kind: type, members: list[str]) -> None:
    """Tell autodoc the order of a class's members. It would look in `__module__`, and not find them."""
    analyzer = ModuleAnalyzer.for_module(kind.__module__)
    analyzer.analyze()
    for index, member in enumerate(members):
        analyzer.tagorder[f"{kind.__qualname__}.{member}"] = index


def describe_class(package: str, name: str, kind: type) -> Iterator[str]:
    require_docstring(f"{package}.{name}", kind.__doc__)
    is_error = issubclass(kind, BaseException)
    directive = "autoexception" if is_error else "autoclass"
    signature = "" if is_constructed(package, name, kind) else "()"  # an explicit one hides the real one
    yield f".. {directive}:: {name}{signature}"
    if members := members_of(kind, f"{package}.{name}"):
        keep_order(kind, members)
        yield f"   :members: {', '.join(members)}"
        yield "   :undoc-members:"
        yield "   :member-order: bysource"
    if is_error or issubclass(kind, enum.Enum):
        yield "   :show-inheritance:"


def describe_value(name: str, value: object) -> Iterator[str]:
    """A constant or a type alias. Its docstring follows it in the module that defines it."""
    docstring: list[str] = []
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("a2al.") and vars(module).get(name) is value:
            docstring = ModuleAnalyzer.for_module(module_name).find_attr_docs().get(("", name), docstring)
    choices = [kind for kind in typing.get_args(value) if is_class(kind) and is_exported(kind)]
    if choices and isinstance(value, types.UnionType):
        links = (f":class:`~{home_of(kind.__name__, kind)}.{kind.__name__}`" for kind in choices)
        docstring = [*docstring, "", f"Its classes: {', '.join(links)}."]
    require_docstring(name, "".join(docstring))
    yield f".. py:data:: {name}"
    yield ""
    yield from (f"   {line}" for line in docstring)


class PublicApi(SphinxDirective):
    """`.. public-api:: PACKAGE`. With `:only:`, just those of its names."""

    required_arguments = 1
    option_spec: typing.ClassVar = {"only": str.split}

    def run(self) -> list[Any]:
        [package] = self.arguments
        self.env.note_reread()  # Sphinx cannot tell when an `__all__` changes
        lines = [f".. py:module:: {package}", ""]
        elsewhere = []
        for name, value in sorted(exports(package).items(), key=lambda item: item[0].lower()):
            if name not in self.options.get("only", [name]):
                continue
            home = home_of(name, value)
            if home != package:
                elsewhere.append(f":obj:`~{home}.{name}`")
            elif is_class(value):
                lines += [*describe_class(package, name, value), ""]
            elif inspect.isfunction(value):
                require_docstring(f"{package}.{name}", value.__doc__)
                lines += [f".. autofunction:: {name}", ""]
            else:
                lines += [*describe_value(name, value), ""]
        if elsewhere:
            lines[2:2] = [f"It also exports these, which other pages describe: {', '.join(elsewhere)}.", ""]
        return self.parse_text_to_nodes("\n".join(lines))


def show_public_bases(app: Sphinx, path: str, kind: type, options: object, bases: list[Any]) -> None:
    """Put the nearest public classes in the place of a private base."""
    public = [base for base in kind.__mro__[1:] if is_exported(base) or not is_ours(base)]
    nearest = [base for base in public if not any(base in other.__mro__[1:] for other in public)]
    bases[:] = [
        f":class:`~{home_of(base.__name__, base)}.{base.__name__}`" if is_ours(base) else base
        for base in nearest
    ]


def keep_colons(app: Sphinx, what: str, path: str, value: object, options: object, lines: list[str]) -> None:
    """Start a property's docstring with an empty comment.

    Napoleon takes whatever precedes a colon in the first line for a type. Our types are annotations.
    """
    if what in ("attribute", "property") and lines:
        lines[:0] = ["..", ""]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("public-api", PublicApi)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)  # before napoleon
    app.connect("autodoc-process-bases", show_public_bases)
    return {"parallel_read_safe": True}
