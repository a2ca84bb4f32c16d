"""Three rules of docs/architecture.md that no linter checks."""

import ast
from pathlib import Path

import pytest

from proxy_core.api import ROUTES

ROOT = Path(__file__).parents[2]
MODULES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in ("registry", "proxy_core", "pd_proxy", "dp_proxy")
    for path in sorted((ROOT / package).rglob("*.py"))
}


def is_on(node, *names):
    return isinstance(node.value, ast.Name) and node.value.id in names


def assigned(tree):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node for node in nodes if isinstance(node.ctx, ast.Store)]


def declared(tree):
    """The names of the fields that the module's own classes have."""
    names = {node.attr for node in assigned(tree) if is_on(node, "self")}
    for node in ast.walk(tree):
        for line in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(line, ast.AnnAssign):
                names.add(line.target.id)
    return names


FIELDS = {name: declared(tree) for name, tree in MODULES.items()}
ALLOWED = {
    # These are argparse's fields, whose names some of ours share.
    ("proxy_core/config/help.py", "description"),
    ("proxy_core/config/help.py", "usage"),
    # And this is h2's.
    ("proxy_core/server/hypercorn_bridge.py", "headers"),
}


def test_no_module_assigns_the_fields_of_another():
    ours = set().union(*FIELDS.values())
    foreign = {
        (name, node.attr)
        for name, tree in MODULES.items()
        for node in assigned(tree)
        if node.attr in ours - FIELDS[name]
    }
    assert foreign == ALLOWED


_OF_SETS = {"add", "discard", "remove", "pop", "clear", "update", "difference_update"}
_OF_LISTS = {"append", "extend", "insert", "remove", "pop", "clear", "sort", "reverse", "[]"}
_OF_DICTS = {"pop", "popitem", "clear", "update", "setdefault", "move_to_end", "subtract", "[]"}
CHANGES = {
    **dict.fromkeys(("set", "Set", "SetComp", "WeakSet"), _OF_SETS),
    **dict.fromkeys(("list", "List", "ListComp", "Headers", "bytearray"), _OF_LISTS),
    "deque": _OF_LISTS | {"appendleft", "popleft", "rotate"},
    **dict.fromkeys(("dict", "Dict", "DictComp", "defaultdict", "OrderedDict"), _OF_DICTS),
    **dict.fromkeys(("Counter", "WeakKeyDictionary", "WeakValueDictionary"), _OF_DICTS),
}


def changes_to(node):
    """How one can change what this annotation or value stands for, if that is a container."""
    match node:
        case ast.Subscript(value=inner) | ast.Call(func=inner) | ast.BinOp(left=inner):
            return changes_to(inner)
        case ast.Attribute(value=inner, attr="fromkeys"):
            return changes_to(inner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return CHANGES.get(name, set())
    return CHANGES.get(type(node).__name__, set())


def containers(tree):
    """Yield each container that the module's classes have, with each way to change it."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    for owner in classes:
        for node in ast.walk(owner):
            match node:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=kind) if node in owner.body:
                    pass
                case ast.AnnAssign(target=ast.Attribute(attr=name), annotation=kind):
                    pass
                case ast.Assign(targets=[ast.Attribute(attr=name), *_], value=kind):
                    pass
                case _:
                    continue
            yield from ((name, change) for change in changes_to(kind))


def changes_in(function):
    """Yield each field of another object that the function changes, also through a local name."""
    aliases = {}
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                aliases[name] = value
            case ast.NamedExpr(target=ast.Name(id=name), value=value):
                aliases[name] = value
    for node in ast.walk(function):
        match node:
            case ast.Call(func=ast.Attribute(value=changed, attr=change)):
                pass
            case ast.Subscript(value=changed, ctx=ast.Store() | ast.Del()):
                change = "[]"
            case _:
                continue
        changed = aliases.get(changed.id) if isinstance(changed, ast.Name) else changed
        # A `response` is Quart's.
        if isinstance(changed, ast.Attribute) and not is_on(changed, "self", "response"):
            yield changed.attr, change


def foreign_changes(modules):
    own = {name: set(containers(tree)) for name, tree in modules.items()}
    ours = set().union(*own.values())
    return {
        (name, *change)
        for name, tree in modules.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for change in changes_in(function)
        if change in ours and change not in own[name]
    }


# These run once for each token, where a method call would cost too much.
FOR_SPEED = {
    *(("proxy_core/link/outbox.py", column, "append") for column in ("ids", "chunks", "notes")),
    *(("proxy_core/relay/lane.py", column, "append") for column in ("writes", "chunks")),
}


def test_no_module_changes_the_containers_of_another():
    assert foreign_changes(MODULES) <= FOR_SPEED


@pytest.mark.parametrize(
    ("line", "is_found"),
    [
        ("pool.order.append(1)", True),
        ("self.pool.names.add(1)", True),
        ("pool.table.pop(1)", True),
        ("pool.table.update({})", True),
        ("del pool.table[1]", True),
        ("pool.table[1] += 1", True),
        ("order = pool.order; order.remove(1)", True),
        ("pool.table.get(1)", False),
        ("order = list(pool.order); order.remove(1)", False),
    ],
)
def test_each_kind_of_change_is_found(line, is_found):
    owner = "class Pool:\n order: list[int]\n def f(self): self.names = set(); self.table = {}"
    modules = {"owner": ast.parse(owner), "user": ast.parse(f"def f(self, pool): {line}")}
    assert bool(foreign_changes(modules)) == is_found


@pytest.mark.parametrize("path", ROUTES)
def test_only_the_table_of_routes_names_a_path(path):
    naming = {
        name
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in (path, path.encode())
    }
    assert naming == {"proxy_core/api/__init__.py"}
