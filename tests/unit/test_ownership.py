"""Two rules of docs/architecture.md that no linter checks."""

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


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def assigned(tree):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node for node in nodes if isinstance(node.ctx, ast.Store)]


def declared(tree):
    """The names of the fields that the module's own classes have."""
    names = {node.attr for node in assigned(tree) if is_on_self(node)}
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


@pytest.mark.parametrize("path", ROUTES)
def test_only_the_table_of_routes_names_a_path(path):
    naming = {
        name
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in (path, path.encode())
    }
    assert naming == {"proxy_core/api/__init__.py"}
