"""Thousands of small requests of one tenant, all in the sidecar at the same moment."""

import asyncio
import json
import math
from collections import Counter

import pytest

from extproc.isolation.settings import Settings
from extproc.sidecar.bounds import uploads
from extproc.sidecar.bounds.rates import Rates
from extproc.sidecar.bounds.scheduler import Scheduler
from extproc.sidecar.bounds.uploads import MIB, Uploads
from extproc.sidecar.journal import Journal
from extproc.sidecar.processor import Processor, Snapshot
from extproc.sidecar.tally import Tally
from extproc.sidecar.wire import ext_proc_pb2 as wire
from tests.people import bearer
from tests.unit.rules import SECRET, TENANTS
from tests.unit.test_processor import headers, marker


@pytest.fixture(autouse=True)
def no_upload_counts_as_slow(monkeypatch):
    """The bodies are held back until all the headers are in, however long that takes."""
    monkeypatch.setattr(uploads, "_TRUST_SECONDS", 600)
    monkeypatch.setattr(uploads, "_STALL_SECONDS", 600)


class Call:
    """Envoy's side of one request. Its body comes when `all_here` is set."""

    def __init__(self, who, body, is_chunked, all_here):
        framing = {} if is_chunked else {"content-length": str(len(body))}
        self._head = headers(**{":path": "/v1/embeddings", **bearer(who), **framing})
        self._body, self._all_here = body, all_here

    def invocation_metadata(self):
        return ()

    async def read(self):
        if head := self._head:
            self._head = None
            return head.SerializeToString()
        await self._all_here.wait()
        await asyncio.sleep(0)
        return wire.ProcessingRequest(request_body={"body": self._body}).SerializeToString()

    async def write(self, reply):
        pass


def outcomes(senders, size, is_chunked):
    """The tenant and the fate of each request, in the order in which they ended."""
    body, ended = json.dumps({"input": ["x" * size]}).encode(), []
    processor = Processor(Settings(), Scheduler(), Uploads(256 * MIB), Rates.create(), Journal(Tally()))
    processor.snapshot = Snapshot(SECRET, TENANTS, None, expires=math.inf)

    async def send(who, all_here):
        reply = wire.ProcessingResponse.FromString(await processor.process(Call(who, body, is_chunked, all_here)))
        ended.append((who, "admitted" if marker(reply).get("admitted") else reply.immediate_response.details))

    async def run():
        all_here = asyncio.Event()
        calls = asyncio.gather(*(send(who, all_here) for who in senders))
        await asyncio.sleep(0)
        all_here.set()
        await calls

    asyncio.run(run())
    return ended


@pytest.mark.load
@pytest.mark.parametrize("is_chunked", [False, True], ids=["length", "chunked"])
@pytest.mark.parametrize("size", [1000, 30_000])
def test_three_thousand_embeddings_at_once_are_all_admitted_and_so_is_a_neighbour(size, is_chunked):
    ended = outcomes(["acme"] * 3000 + ["globex"], size, is_chunked)
    assert Counter(ended) == {("acme", "admitted"): 3000, ("globex", "admitted"): 1}


@pytest.mark.load
def test_a_neighbour_does_not_wait_for_the_line_of_a_burst():
    assert outcomes(["acme"] * 3000 + ["globex"], 1000, is_chunked=True).index(("globex", "admitted")) < 10


@pytest.mark.load
def test_a_chunked_burst_that_proves_larger_is_cut_to_the_tenants_budget():
    fates = Counter(fate for _, fate in outcomes(["acme"] * 1000, MIB - 100, is_chunked=True))
    assert fates.keys() == {"admitted", "saltgate_tenant_uploads"}
    assert 250 <= fates["admitted"] <= 260
