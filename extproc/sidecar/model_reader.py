"""Keeps a copy of each vLLM cluster's list of models.

Each cluster is read by a thread of its own in the supervisor. No request waits for one, and a list that is slow, huge,
malformed or away leaves the last good one in force.
"""

import threading
import time
from collections.abc import Sequence

import httpx
import msgspec

from extproc.isolation.catalog import Catalog, Model
from extproc.sidecar.log import log
from extproc.upstream import Upstream

_REFRESH_SECONDS = 3
_RETRY_SECONDS = 0.5
_REPLY_SECONDS = 5
MAX_LIST_BYTES = 8 * 2**20  # about 15,000 adapters


class _List(msgspec.Struct):
    data: list[Model]


class _Unreadable(Exception):
    """Its text quotes nothing of the reply."""


class ModelReader:
    def __init__(self, upstreams: Sequence[Upstream], engine_key: str | None) -> None:
        self._upstreams = upstreams
        self._engine_key = engine_key
        self._lists: list[list[Model] | None] = [None] * len(upstreams)
        self._lock = threading.Lock()
        self._tried = threading.Semaphore(0)
        self.catalog = Catalog.merge(self._lists) if upstreams else None
        self.failing: set[Upstream] = set()

    def start(self, patience: float) -> None:
        """Waits a moment for the first lists, so that the first requests aren't refused for want of them."""
        for index, upstream in enumerate(self._upstreams):
            client = upstream.client(self._engine_key, _REPLY_SECONDS)
            threading.Thread(target=self._follow, args=(index, client), daemon=True).start()
        deadline = time.monotonic() + patience
        for _ in self._upstreams:
            self._tried.acquire(timeout=max(deadline - time.monotonic(), 0))

    def _follow(self, index: int, client: httpx.Client) -> None:
        self._refresh(index, client)
        self._tried.release()
        while True:
            time.sleep(_RETRY_SECONDS if self._lists[index] is None else _REFRESH_SECONDS)
            self._refresh(index, client)

    def _refresh(self, index: int, client: httpx.Client) -> None:
        upstream = self._upstreams[index]
        try:
            models = _read(client)
        except _Unreadable as cause:
            if upstream not in self.failing:
                self.failing.add(upstream)
                log("warning", "models_not_read", upstream=str(upstream.url), message=str(cause))
            return
        if upstream in self.failing or self._lists[index] is None:
            self.failing.discard(upstream)
            log("info", "models_read", upstream=str(upstream.url), models=len(models))
        with self._lock:
            if _without_times(models) != _without_times(self._lists[index] or []):
                self._lists[index] = models
                self.catalog = Catalog.merge(self._lists)


def _without_times(models: list[Model]) -> list[Model]:
    """vLLM stamps each entry with the time of the request."""
    return [msgspec.structs.replace(model, created=0) for model in models]


def _read(client: httpx.Client) -> list[Model]:
    content, deadline = bytearray(), time.monotonic() + _REPLY_SECONDS
    try:
        with client.stream("GET", "/v1/models", headers={"accept-encoding": "identity"}) as reply:
            if reply.status_code != 200:
                remedy = " Give the sidecar vLLM's key in VLLM_API_KEY." if reply.status_code == 401 else ""
                raise _Unreadable(f"/v1/models answers {reply.status_code}.{remedy}")
            for chunk in reply.iter_raw():
                content += chunk
                if len(content) > MAX_LIST_BYTES or time.monotonic() > deadline:
                    raise _Unreadable(f"The list is over {MAX_LIST_BYTES >> 20} MiB, or takes over {_REPLY_SECONDS} s.")
        models = msgspec.json.decode(content, type=_List).data
    except httpx.HTTPError as error:
        raise _Unreadable(f"There is no answer from /v1/models ({type(error).__name__}).") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise _Unreadable("The reply is not a list of models.") from None
    if not models:  # a router that has lost its replicas
        raise _Unreadable("The list is empty.")
    return models
