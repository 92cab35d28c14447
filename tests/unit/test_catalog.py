"""Which models a caller sees and may use. tests/envoy/test_adapters.py has the same with real clients."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from extproc.common.upstream import parse_clusters
from extproc.isolation import model_list
from extproc.isolation.catalog import AllBut, Catalog, Model
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.tenants import file as tenants
from tests import people
from tests.unit.rules import admission, rewritten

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


ONE, TWO = Catalog.merge([[BASE, ADAPTER]]), Catalog.merge([[BASE], [Model("large")]])


@pytest.mark.parametrize("body", [{}, {"model": None}, {"model": ""}], ids=str)
@pytest.mark.parametrize(
    ("defaults", "acmes", "catalog", "passes"),
    [
        ("{}", "", TWO, True),
        ("{}", "", None, True),
        ("{models: all}", "", None, True),
        ("{models: [base]}", "", ONE, True),
        ("{models: [lora]}", "", ONE, False),
        ("{models: []}", "", ONE, False),
        ("{models: [base]}", "", TWO, False),
        ("{models: [base]}", "", Catalog.merge([[BASE], None]), False),
        ("{models: [base]}", "", None, False),
        ("{models: all}", "models: [lora]", ONE, False),
    ],
)
def test_the_name_may_be_left_out_only_where_vllms_choice_is_sure_to_be_open(body, defaults, acmes, catalog, passes):
    text = people.TENANTS.replace("  acme:\n", f"  acme:\n    {acmes}\n") + f"defaults: {defaults}\n"
    known = tenants.parse(text, Path("tenants.yaml"))[0]
    if passes:
        assert rewritten(body, known=known, catalog=catalog).items() >= body.items()
    else:
        with pytest.raises(Refusal, match="no_model"):
            rewritten(body, known=known, catalog=catalog)


def test_commas_join_the_replicas_of_a_cluster():
    clusters = parse_clusters(["http://a:1, http://b:1 http://c:1", "http://d:1/v1,http://e:1"], None)
    assert [[replica.url.host for replica in cluster] for cluster in clusters] == [["a", "b"], ["c"], ["d", "e"]]
    for text, cause in (
        ("http://a:1,", "each side"),
        ("http://a:1,http://a:1", "twice"),
        ("http://a:1,b", "look like"),
    ):
        with pytest.raises(ValueError, match=cause):
            parse_clusters([text], None)
