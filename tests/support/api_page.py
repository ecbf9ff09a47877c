"""Write docs/reference.md from the source: `make reference`. A test fails when the two differ."""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
PACKAGES = ["transports", "testing", "httpx", "mcp", "tasks", "coalition", "core"]
MODULES = ["a2al", *(f"a2al.{name}" for name in PACKAGES)]
CONSTANTS = {
    "Address": "An IP in canonical text and a port: `tuple[str, int]`.",
    "ANYONE": "In an access rule, every caller that no other rule names.",
    "PUBLIC_NETWORK": "As `bootstrap`, the public network's seeds.",
    "USDC_ON_BASE": "The `Token` for USDC on the Base chain.",
}
# Users are given these, and never call their constructors.
HANDED_OUT = "Access Agent Chat Contacts Host Inbox Member Notes Objects PeerStream Records Room Rooms Shop"
# The rest of these classes is for the node's own drivers, and is not promised.
NARROWED = {
    "Dht": "__init__ deadline drain join host search handle_seeds handle_local_addresses handle_datagram "
    "handle_timeout",
    "QuicEndpoint": "__init__ deadline has_work drain host dial close handle_datagrams handle_timeout",
    "Record": "",
}
HEAD = """# Reference

Every public name, with its signature and docstring. What is not on this page may change. `make reference`
writes it from the source. [`a2al.blocking`](blocking.md) has the names of `a2al`, without `async`, and
adds `open` and `close` where a `with` block will not do.
"""


class Undocumented(Exception):
    """A public name has no docstring."""


def tree_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def prose(node):
    if not (text := ast.get_docstring(node)):
        raise Undocumented(ast.unparse(node)[:200])
    return re.sub(r"(?<!\n)\n(?!\n)", " ", text)


def code(node):
    """With no quotes around the names of types, and no module before the built-in ones."""
    text = ast.unparse(node).replace("builtins.", "")
    return re.sub(r"(^|: )'([A-Zh][^']*|str \|[^']*|float \|[^']*)'", r"\1\2", text)


def signature(node, name):
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    returns = code(node.returns)
    if "property" in decorators:
        return f"{name}: {returns}"
    arguments = re.sub(r"^(self|cls)(, |$)(/(, |$))?", "", code(node.args))
    arguments = re.sub(r"(: [^=]+?)=", r"\1 = ", arguments)
    if "asynccontextmanager" in decorators:
        return f"async with {name}({arguments}) as {returns.removeprefix('AsyncIterator[')[:-1]}"
    yields = any(isinstance(inner, ast.Yield) for inner in ast.walk(node))
    waits = isinstance(node, ast.AsyncFunctionDef) and not yields
    return f"{'await ' * waits}{name}({arguments})" + f" -> {returns}" * (returns != "None")


def is_shown(kind, function):
    if kind.__name__ in NARROWED:
        return function.name in NARROWED[kind.__name__].split()
    if function.name == "__init__":
        return kind.__name__ not in HANDED_OUT.split() and not issubclass(kind, Exception)
    is_inherited = any(hasattr(base, function.name) for base in kind.__bases__)
    return function.name[0] != "_" and not (is_inherited and not ast.get_docstring(function))


def describe_field(field):
    value = field.value
    if isinstance(value, ast.Call):
        options = {option.arg: option.value for option in value.keywords}
        factory = options.get("factory") or options.get("default_factory") or next(iter(value.args), None)
        value = options.get("default") or (factory and getattr(factory, "body", ast.Call(factory, [], [])))
    return f"`{field.target.id}: {code(field.annotation)}{f' = {ast.unparse(value)}' if value else ''}`"


def describe_error(kind):
    """Its attributes are what its constructor takes after the message."""
    bases = [base for base in kind.__mro__[1:-2] if base.__name__[0] != "_"]
    kinds = " and ".join(f"`{base.__name__}`" for base in bases[:-1] or bases)
    names = list(inspect.signature(kind.__init__).parameters)[2:] if inspect.isfunction(kind.__init__) else []
    return f"A kind of {kinds}{', with ' * bool(names)}{', '.join(f'`{name}`' for name in names)}."


def describe_class(name, kind):
    body = tree_of(kind).body
    functions = (node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    functions = {function.name: function for function in functions if is_shown(kind, function)}
    if init := functions.pop("__init__", None):
        yield f"`{signature(init, name)}`"
    yield prose(tree_of(kind))
    if issubclass(kind, Exception):
        yield describe_error(kind)
    if issubclass(kind, enum.Enum):
        yield f"Values: {', '.join(f'`{one.name} = {one.value!r}`' for one in kind)}."
    if fields := [node for node in body if isinstance(node, ast.AnnAssign) and node.target.id[0] != "_"]:
        yield f"Fields: {', '.join(map(describe_field, fields))}."
    if functions:
        rows = []
        for function in functions.values():
            is_static = any(ast.unparse(decorator) == "classmethod" for decorator in function.decorator_list)
            title = signature(function, f"{name}." * is_static + function.name)
            rows.append(f"- `{title}`<br>{' '.join(prose(function).split())}")
        yield "\n".join(rows)


def describe(name, thing):
    if name in CONSTANTS:
        return [CONSTANTS[name]]
    if inspect.isclass(thing):
        return describe_class(name, thing)
    if inspect.isfunction(thing):
        return [f"`{signature(tree := tree_of(thing), name)}`", prose(tree)]
    return [f"Any of {', '.join(f'`{kind.__name__}`' for kind in thing.__args__)}."]


def render():
    parts = [HEAD.strip(), " · ".join(f"[{name}](#{name.replace('.', '')})" for name in MODULES)]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            parts += [f"### {name}", *describe(name, getattr(module, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
