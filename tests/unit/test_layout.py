"""Imports run one way, towards isolation/."""

import re

import pytest

from tests.common import ROOT


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("isolation", r"extproc(?!\.isolation)|grpc|google|os\b|pathlib|socket|asyncio"),
        ("sidecar", r"extproc\.(local|audit|cli)|envoy_data_plane"),
        ("audit", r"extproc\.(sidecar|local)"),
    ],
)
def test_a_package_keeps_to_its_imports(folder, forbidden):
    files = list((ROOT / "extproc" / folder).rglob("*.py"))
    assert files
    assert [file.name for file in files if re.search(rf"(?m)^\s*(from|import) ({forbidden})", file.read_text())] == []
