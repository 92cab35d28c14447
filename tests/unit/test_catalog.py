"""Which models a caller sees and may use. tests/envoy/test_adapters.py has the same with real clients."""

import json

import pytest
from msgspec.structs import replace

from extproc.isolation import model_list
from extproc.isolation.catalog import AllBut, Catalog, Model
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from tests.unit.rules import admission

BASE, ADAPTER = Model("base"), Model("lora", parent="base")


def answer(path, access, catalog):
    admitted = admission(path, headers={":method": "GET"}, has_body=False, open="models")
    return model_list.answer(Request({":path": [path.encode()]}, False), replace(admitted, models=access), catalog)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_name_that_is_an_adapter_on_any_cluster_is_no_base_model(order):
    lists = list(order([[BASE, ADAPTER], [Model(ADAPTER.id)]]))
    assert Catalog.merge(lists).base_models == (BASE.id,)


def test_a_list_leaves_out_what_the_caller_may_not_use():
    page = answer("/v1/models", AllBut({ADAPTER.id}), Catalog.merge([[BASE, ADAPTER]]))
    assert [model["id"] for model in json.loads(page.body)["data"]] == [BASE.id]


def test_without_a_catalog_only_the_list_itself_is_left_to_vllm():
    assert answer("/v1/models", AllBut(), None) is None
    with pytest.raises(Refusal, match="closed_endpoint"):
        answer("/v1/models/base", AllBut(), None)
