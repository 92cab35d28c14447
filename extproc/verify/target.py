"""The deployment under test. No proxy is used and no redirect followed, so nothing else is contacted."""

import hashlib
import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import NamedTuple, TypeVar

import httpx
from sseclient import SSEClient

from extproc.isolation.identity import KEY_ID_LENGTH, key_hash
from extproc.verify.apis import CARRIERS, Case, Json, Mode, dig, has_token
from extproc.verify.prompts import nonce

_TRIES = 5
_PASSING = (429, 502, 503, 504)
_MOST_BYTES = 16 * 2**20
T = TypeVar("T")


@dataclass(frozen=True)
class Caller:
    name: str
    key: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    """A PEM file with a client certificate and its key."""

    @property
    def description(self) -> str:
        """A key's id is what `saltgate keys list` and the access log show."""
        if self.certificate:
            return f"certificate file {hashlib.sha256(self.certificate.read_bytes()).hexdigest()[:KEY_ID_LENGTH]}"
        return f"key id {key_hash((self.key or '').encode())[:KEY_ID_LENGTH]}"


NOBODY = Caller("a caller without credentials")


class Failure(Exception):
    """A request that gave no measurement. The text quotes nothing of the reply, which could hold a salt or a key."""

    def __init__(self, message: str, status: int | None = None, passing: bool = False, wait: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.passing = passing or status in _PASSING
        self.wait = min(int(wait), 60) if wait.isdecimal() and len(wait) < 9 else None


class GaveUp(Exception):
    """The deployment hangs or stays down, so the audit ends."""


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


class Target(ExitStack):
    def __init__(
        self, url: str, ca: Path | None, model: str | None, on_request: Callable[[], object], timeout: float = 120
    ) -> None:
        super().__init__()
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self.other_models: list[str] = []
        self.requests = 0
        self.scopes: dict[Caller, set[str]] = {}
        """Each x-cache-scope that saltgate has added."""
        self._ca = ca
        self._on_request = on_request
        self._timeout = timeout
        self._salt = nonce()
        self._clients: dict[Caller, httpx.Client] = {}
        self._failures_in_a_row = 0

    def find_model(self, caller: Caller) -> str:
        if self.model is None:
            reply = self.request(caller, "GET", "/v1/models")
            listed = dig(parse(reply.content), "data")
            names = [
                name
                for each in (listed if isinstance(listed, list) else ())
                if isinstance(name := dig(each, "id"), str)
            ]
            if not names:
                remedy = f"Check {caller.name}'s key." if reply.status == 401 else "Pass --model."
                raise Failure(f"/v1/models gave {reply.status} and no model. {remedy}")
            self.model, *self.other_models = names
        return self.model

    def request(self, caller: Caller, method: str, path: str, body: Json | None = None) -> Reply:
        def once() -> Reply:
            with self._exchange(caller, method, path, body, {}) as (response, chunks, _):
                return Reply(response.status_code, b"".join(chunks))

        try:
            return retrying(once)
        except Failure as failure:
            if failure.status is None:
                raise
            return Reply(failure.status, b"")

    def greet(self, caller: Caller, case: Case, key: str | None = None) -> Sample:
        """A small request that measures nothing, so it can be repeated."""
        return retrying(lambda: self.ask(caller, case, case.api.make(0) if case.api.make else "Hello", key))

    def ask(self, caller: Caller, case: Case, subject: str, key: str | None = None) -> Sample:
        body = case.api.body(case.model or self.find_model(caller), subject, case.mode)
        body |= {"prompt_cache_key": key} if key else {}
        headers: dict[str, str] = {}
        for name in case.carriers:
            more_body, more_headers = CARRIERS[name](self._salt)
            body |= more_body
            headers |= more_headers
        cached = first_token = None
        with self._exchange(caller, "POST", case.api.path, body, headers) as (response, chunks, started):
            if response.status_code != 200:
                raise Failure(f"{caller.name} got status {response.status_code}", response.status_code)
            for event in [parse(b"".join(chunks))] if case.mode is Mode.WHOLE else _events(chunks):
                if dig(event, "error") or dig(event, "response", "error") or not isinstance(event, dict):
                    raise Failure(f"{caller.name} got a 200 that holds an error, or no JSON")
                if first_token is None and (case.mode is Mode.WHOLE or has_token(event)):
                    first_token = perf_counter()
                if (count := case.api.cached(event)) is not None:
                    cached = count
        if first_token is None:
            raise Failure(f"{caller.name} got a stream without a token")
        if scope := response.headers.get("x-cache-scope"):
            self.scopes.setdefault(caller, set()).add(scope)
        replica = "".join(filter(str.isprintable, response.headers.get("x-cache-replica", "")[:200]))
        return Sample(cached, round((first_token - started) * 1000, 3), replica or None)

    @contextmanager
    def _exchange(
        self, caller: Caller, method: str, path: str, body: Json | None, headers: dict[str, str]
    ) -> Iterator[tuple[httpx.Response, Iterator[bytes], float]]:
        if self._failures_in_a_row >= 3 * _TRIES:
            raise GaveUp(f"{self._failures_in_a_row} requests in a row failed")
        client, content = self._client(caller), None if body is None else json.dumps(body)
        headers = headers | {"accept-encoding": "identity"} | ({"content-type": "application/json"} if content else {})
        if path == "/v1/messages":
            headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": caller.key} if caller.key else {})
        self.requests += 1
        self._on_request()
        self._failures_in_a_row += caller is not NOBODY  # whose refusal may come in the TLS handshake
        deadline, started = monotonic() + self._timeout, perf_counter()
        try:
            with client.stream(method, self.url + path, content=content, headers=headers) as response:
                if (status := response.status_code) in _PASSING:
                    wait = response.headers.get("retry-after", "")
                    raise Failure(f"{caller.name} got status {status}", status, wait=wait)
                self._failures_in_a_row = 0
                yield response, _bounded(response, deadline), started
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise GaveUp(f"{caller.name} got no whole reply in {self._timeout:g} s. Raise --timeout") from None
        except httpx.RequestError as error:
            hint = " Pass its CA with --ca." if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            passing = caller is not NOBODY and self.requests > 1
            raise Failure(f"{caller.name} got no reply: {cause}.{hint}", passing=passing) from None

    def _client(self, caller: Caller) -> httpx.Client:
        if caller not in self._clients:
            try:
                context = ssl.create_default_context(cafile=self._ca)
                if caller.certificate:
                    context.load_cert_chain(caller.certificate)
            except ssl.SSLError:
                raise Failure(f"--ca must be PEM, and {caller.name}'s certificate PEM with its key.") from None
            headers = {"authorization": f"Bearer {caller.key}"} if caller.key else {}
            client = httpx.Client(
                verify=context, headers=headers, timeout=httpx.Timeout(self._timeout, connect=10), trust_env=False
            )
            self._clients[caller] = self.enter_context(client)
        return self._clients[caller]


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
            raise GaveUp("a reply to a request for one token was over 16 MiB")
        yield chunk


def _events(chunks: Iterator[bytes]) -> Iterator[object]:
    return (parse(event.data.encode()) for event in SSEClient(chunks).events() if event.data.strip() != "[DONE]")
