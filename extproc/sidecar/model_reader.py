"""Keeps a copy of each vLLM cluster's list of models.

Each replica is read by a thread of its own in the supervisor, and no request waits for one. A replica whose list is
slow, huge, malformed or away counts as silent. A cluster has the models of its replicas that answer, and keeps the last
of those while all are silent. A silent replica may still be serving, so what it last called an adapter stays closed.
"""

import threading
import time
from collections.abc import Sequence

import httpx
import msgspec

from extproc.common.upstream import Upstream
from extproc.isolation.catalog import Catalog, Model
from extproc.sidecar.log import log

_REFRESH_SECONDS = 3
_RETRY_SECONDS = 0.5
_REPLY_SECONDS = 5
MAX_LIST_BYTES = 8 * 2**20  # about 15,000 adapters


class _List(msgspec.Struct):
    data: list[Model]


class _Unreadable(Exception):
    """A list of models could not be read. Its text quotes nothing of the reply."""


class ModelReader:
    def __init__(self, clusters: Sequence[Sequence[Upstream]], engine_key: str | None) -> None:
        """Each cluster is given as its replicas."""
        self._clusters = clusters
        self._engine_key = engine_key
        self._last_good: dict[Upstream, list[Model]] = {}
        self._failing: set[Upstream] = set()
        self._in_force: list[list[Model] | None] = [None] * len(clusters)
        self._lock = threading.Lock()
        self._tried = threading.Semaphore(0)
        self.catalog = Catalog.merge(self._in_force) if clusters else None

    @property
    def is_stale(self) -> bool:
        """Whether there is a cluster of which no replica answers."""
        return any(self._failing.issuperset(replicas) for replicas in self._clusters)

    def start(self, patience: float) -> None:
        """Waits a moment for the first lists, so that the first requests aren't refused for want of them."""
        replicas = [replica for cluster in self._clusters for replica in cluster]
        for replica in replicas:
            client = replica.client(self._engine_key, _REPLY_SECONDS)
            threading.Thread(target=self._follow, args=(replica, client), daemon=True).start()
        deadline = time.monotonic() + patience
        for _ in replicas:
            self._tried.acquire(timeout=max(deadline - time.monotonic(), 0))

    def _follow(self, replica: Upstream, client: httpx.Client) -> None:
        self._refresh(replica, client)
        self._tried.release()
        while True:
            time.sleep(_REFRESH_SECONDS if replica in self._last_good else _RETRY_SECONDS)
            self._refresh(replica, client)

    def _refresh(self, replica: Upstream, client: httpx.Client) -> None:
        try:
            models = _read(client)
        except _Unreadable as cause:
            if replica not in self._failing:
                with self._lock:
                    self._failing.add(replica)
                    self._merge()
                log("warning", "models_not_read", upstream=str(replica.url), message=str(cause))
            return
        is_back = replica in self._failing or replica not in self._last_good
        if is_back or _without_times(models) != _without_times(self._last_good[replica]):
            with self._lock:
                self._failing.discard(replica)
                self._last_good[replica] = models
                self._merge()
        if is_back:
            log("info", "models_read", upstream=str(replica.url), models=len(models))

    def _merge(self) -> None:
        answering = {replica: models for replica, models in self._last_good.items() if replica not in self._failing}
        for index, replicas in enumerate(self._clusters):
            if models := [model for replica in replicas for model in answering.get(replica, ())]:
                self._in_force[index] = models
        adapters = {model.id for models in self._last_good.values() for model in models if model.parent is not None}
        self.catalog = Catalog.merge(self._in_force, adapters)


def _without_times(models: list[Model]) -> list[Model]:
    """The models without `created`, which vLLM sets to the time of the request."""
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
