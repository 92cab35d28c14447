"""docs/architecture.md's list of what a security reviewer must read, against the code."""

import ast
import importlib
import re

import grimp

from extproc.isolation.refusal import Refusal
from tests.common import ROOT

_SECTION = (ROOT / "docs/architecture.md").read_text().partition("## What a security reviewer must read")[2]
MUST_READ, THE_REST = (
    {"extproc." + path.replace("/", ".") for path in re.findall(r"`([\w/]+)\.py`", part)}
    for part in _SECTION.split("### The rest of the sidecar")
)
GRAPH = grimp.build_graph("extproc", cache_dir=None)
# A worker and a helper are started by name. run.py also starts `up`, so its own imports are not followed.
STARTS = ("extproc.sidecar.supervisor", "extproc.sidecar.server", "extproc.sidecar.bounds.helper")


def syntax(module):
    path = ROOT / module.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


def has_code(module):
    return any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Call) for node in ast.walk(syntax(module)))


def test_every_module_of_the_sidecar_is_in_exactly_one_list():
    loaded = {module for start in STARTS for module in (start, *GRAPH.find_upstream_modules(start))}
    loaded |= GRAPH.find_descendants("extproc.sidecar") | GRAPH.find_descendants("extproc.isolation")
    assert set(filter(has_code, loaded)) - MUST_READ - THE_REST == set()
    assert (MUST_READ | THE_REST) - GRAPH.modules == set()
    assert set() == MUST_READ & THE_REST


def test_the_rest_can_get_hold_of_nothing_that_decides():
    for module in THE_REST:
        for node in ast.walk(syntax(module)):
            if isinstance(node, ast.Import):
                assert not [alias.name for alias in node.names if alias.name.startswith("extproc")], module
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("extproc") and node.module not in THE_REST:
                for alias in node.names:
                    value = getattr(importlib.import_module(node.module), alias.name)
                    assert value is Refusal or isinstance(value, int | float), (module, alias.name)
