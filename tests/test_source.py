"""Rules for the source as a whole."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def syntax_nodes():
    """Every node of every module, with the module's path."""
    for path in sorted((ROOT / "src").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield str(path.relative_to(ROOT)), node


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path, node in syntax_nodes():
        if isinstance(node, ast.ClassDef):
            places[node.name].append(path)
    assert "Scheduler" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
