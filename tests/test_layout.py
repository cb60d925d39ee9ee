"""The rules of docs/architecture.md that import-linter's layers do not hold."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import unscathed


def test_no_files_import_each_other():
    graph = grimp.build_graph("unscathed", cache_dir=None)
    packages = {name for name in graph.modules if graph.find_children(name)}
    needs = {name: graph.find_modules_directly_imported_by(name) - packages for name in graph.modules - packages}
    assert len(list(TopologicalSorter(needs).static_order())) > 200


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_bytes()) for path in Path(unscathed.__file__).parent.rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
