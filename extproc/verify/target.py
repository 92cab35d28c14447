"""The deployment under test. No proxy is used and no redirect followed, so nothing else is contacted."""

import json
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import NamedTuple, TypeVar

import httpx
from sseclient import SSEClient

from extproc.verify.apis import CARRIERS, Case, Json, Mode, dig, has_token
from extproc.verify.caller import NOBODY, Caller
from extproc.verify.prompts import nonce

_TRIES = 5
_PASSING = (429, 502, 503, 504)
_MOST_BYTES = 16 * 2**20
T = TypeVar("T")


class Failure(Exception):
    """A request that gave no measurement. The text quotes nothing of the reply, which could hold a salt or a key."""

    def __init__(self, message: str, status: int | None = None, passing: bool = False, wait: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.passing = passing or status in _PASSING
        """Whether it may pass, so that the request is worth another try."""
        self.wait = min(int(wait), 60) if wait.isdecimal() and len(wait) < 9 else None

    @property
    def is_refusal(self) -> bool:
        """Whether the deployment will not take this body."""
        return self.status in (400, 403, 413, 415, 422)


class GaveUp(Exception):
    """The deployment hangs, stays down or refuses a key, so the audit ends."""


def retrying(action: Callable[[], T]) -> T:
    for attempt in range(_TRIES - 1):
        try:
            return action()
        except Failure as failure:
            if not failure.passing:
                raise
            sleep(failure.wait or 0.25 * 2**attempt)
    return action()


class Reply(NamedTuple):
    status: int
    content: bytes


@dataclass(frozen=True)
class Sample:
    cached: int | None
    milliseconds: float
    replica: str | None = None
    """The x-cache-replica that audit tenants get."""


class _Thread(threading.local):
    """A thread's connections and failures. Each replica is probed from a thread of its own."""

    def __init__(self) -> None:
        self.clients: dict[Caller, httpx.Client] = {}
        self.failures_in_a_row = 0


class Target(ExitStack):
    def __init__(self, url: str, ca: Path | None, timeout: float = 120) -> None:
        super().__init__()
        self.url = url.rstrip("/").removesuffix("/v1")
        self.requests = 0
        self.scopes: dict[Caller, set[str]] = {}
        """Each x-cache-scope that saltgate has added."""
        self.is_stopped = False
        self._ca = ca
        self._timeout = timeout
        self._salt = nonce()
        self._thread = _Thread()
        self._counting = threading.Lock()
        self._accepted: dict[Caller, Case] = {}
        """The first case that each caller was served."""

    def request(self, caller: Caller, method: str, path: str, body: Json | None = None) -> Reply:
        def once() -> Reply:
            with self._exchange(caller, method, path, body, {}) as (response, chunks, _):
                return Reply(response.status_code, b"".join(chunks))

        try:
            return retrying(once)
        except Failure as failure:
            if failure.status is None:
                raise
            self._thread.failures_in_a_row = 0  # the status is our answer, and may be another application's
            return Reply(failure.status, b"")

    def greet(self, caller: Caller, case: Case, key: str | None = None) -> Sample:
        """A small request that measures nothing, so it can be repeated."""
        return retrying(lambda: self.ask(caller, case, _greeting(case), key))

    def ask(self, caller: Caller, case: Case, subject: str, key: str | None = None) -> Sample:
        """Sends one prompt, and measures the reply. `key` is the prompt_cache_key that chooses the replica."""
        body = case.api.body(case.model, case.preamble + subject, case.mode)
        body |= {"prompt_cache_key": key} if key else {}
        headers: dict[str, str] = {}
        for name in case.carriers:
            more_body, more_headers = CARRIERS[name](self._salt)
            body |= more_body
            headers |= more_headers
        cached = first_token = None
        with self._exchange(caller, "POST", case.api.path, body, headers) as (response, chunks, started):
            if response.status_code == 401 and caller not in self._accepted:
                raise GaveUp(f"The deployment refuses {caller.name}'s key or token with status 401. Check it.")
            if response.status_code != 200:
                raise Failure(f"{caller.name} got status {response.status_code}.", response.status_code)
            for event in [parse(b"".join(chunks))] if case.mode is Mode.WHOLE else _events(chunks):
                if dig(event, "error") or dig(event, "response", "error") or not isinstance(event, dict):
                    raise Failure(f"{caller.name} got a 200 that holds an error, or no JSON.")
                if first_token is None and (case.mode is Mode.WHOLE or has_token(event)):
                    first_token = perf_counter()
                if (count := case.api.cached(event)) is not None:
                    cached = count
        if first_token is None:
            raise Failure(f"{caller.name} got a stream without a token.")
        self._accepted.setdefault(caller, case)
        if scope := response.headers.get("x-cache-scope"):
            self.scopes.setdefault(caller, set()).add(scope)
        replica = printable(response.headers.get("x-cache-replica", ""))
        return Sample(cached, round((first_token - started) * 1000, 3), replica or None)

    @contextmanager
    def _exchange(
        self, caller: Caller, method: str, path: str, body: Json | None, headers: dict[str, str]
    ) -> Iterator[tuple[httpx.Response, Iterator[bytes], float]]:
        if self.is_stopped:
            raise GaveUp("The audit has ended.")
        if self._thread.failures_in_a_row >= 3 * _TRIES:
            raise GaveUp(f"{self._thread.failures_in_a_row} requests in a row failed.")
        client, key = self._client(caller), caller.current_key()
        content = None if body is None else json.dumps(body)
        headers = headers | _headers(path, key) | ({"content-type": "application/json"} if content else {})
        with self._counting:
            self.requests += 1
        if caller is not NOBODY:  # who may rightly be refused in the TLS handshake
            self._thread.failures_in_a_row += 1  # until a reply comes
        deadline, started = monotonic() + self._timeout, perf_counter()
        try:
            with client.stream(method, self.url + path, content=content, headers=headers) as response:
                if (status := response.status_code) in _PASSING:
                    wait = response.headers.get("retry-after", "")
                    raise Failure(f"{caller.name} got status {status}.", status, wait=wait)
                if status == 401:
                    self._require_valid(caller, key)
                self._thread.failures_in_a_row = 0
                yield response, _bounded(response, deadline), started
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise GaveUp(f"{caller.name} got no whole reply in {self._timeout:g} s. Raise --timeout.") from None
        except httpx.RequestError as error:
            hint = " Pass its CA with --ca." if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            passing = caller is not NOBODY and self.requests > 1
            raise Failure(f"{caller.name} got no reply: {cause}.{hint}", passing=passing) from None

    def _require_valid(self, caller: Caller, key: str | None) -> None:
        """After a 401, makes sure that the key still works. Otherwise an expired one would pass for a closed route."""
        if (case := self._accepted.get(caller)) is None:
            return
        path, body = case.api.path, case.api.body(case.model, _greeting(case), Mode.WHOLE)
        headers = _headers(path, key) | {"content-type": "application/json"}
        with self._client(caller).stream("POST", self.url + path, content=json.dumps(body), headers=headers) as reply:
            status = reply.status_code
        if status == 401 and caller.current_key() == key:
            raise GaveUp(
                f"{caller.name}'s key or token worked at first, and has since expired or been revoked. "
                "To renew a token during the audit, keep it in a file and use --key-file-a and --key-file-b."
            )
        if status != 200:
            raise Failure(f"{caller.name} got status 401, and then {status}.", passing=True)

    def _client(self, caller: Caller) -> httpx.Client:
        clients = self._thread.clients
        if caller not in clients:
            try:
                context = ssl.create_default_context(cafile=self._ca)
                if caller.certificate:
                    context.load_cert_chain(caller.certificate)
            except ssl.SSLError:
                raise Failure(f"--ca must be PEM, and {caller.name}'s certificate PEM with its key.") from None
            timeout = httpx.Timeout(self._timeout, connect=10)
            clients[caller] = self.enter_context(httpx.Client(verify=context, timeout=timeout, trust_env=False))
        return clients[caller]


def _greeting(case: Case) -> str:
    return case.api.make(1) if case.api.make else "Hello"


def _headers(path: str, key: str | None) -> dict[str, str]:
    headers = {"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {})
    if path == "/v1/messages":
        headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
    return headers


def printable(name: str) -> str:
    """A name that the deployment gave, fit for a terminal or a file."""
    return "".join(letter if letter.isprintable() else "?" for letter in name[:200])


def parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _bounded(response: httpx.Response, deadline: float) -> Iterator[bytes]:
    size = 0
    for chunk in response.iter_bytes():
        if monotonic() > deadline:
            raise httpx.ReadTimeout("the reply goes on")
        if (size := size + len(chunk)) > _MOST_BYTES:
            raise GaveUp("a reply to a request for one token was over 16 MiB.")
        yield chunk


def _events(chunks: Iterator[bytes]) -> Iterator[object]:
    return (parse(event.data.encode()) for event in SSEClient(chunks).events() if event.data.strip() != "[DONE]")
