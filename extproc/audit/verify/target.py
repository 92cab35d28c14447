"""The deployment under test. No proxy is used and no redirect followed, so nothing else is contacted."""

import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, sleep

import httpx

from extproc.audit.verify.apis import CARRIERS, Case, Json, Mode, dig, has_token
from extproc.audit.verify.prompts import nonce

_RATE_LIMIT_TRIES = 5


@dataclass(frozen=True)
class Caller:
    name: str
    key: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    """A PEM file with a client certificate and its key."""


NOBODY = Caller("a caller without credentials")


class Failure(Exception):
    """A request that gave no measurement. The text quotes nothing of the reply, which could hold a salt or a key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Sample:
    cached: int | None
    milliseconds: float
    scope: str | None
    """The x-cache-scope that saltgate adds."""


class Target(ExitStack):
    def __init__(self, url: str, ca: Path | None, model: str | None, on_request: Callable[[], object]) -> None:
        super().__init__()
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = model
        self.requests = 0
        self._ca = ca
        self._on_request = on_request
        self._salt = nonce()
        self._clients: dict[Caller, httpx.Client] = {}

    def find_model(self, caller: Caller) -> str:
        if self.model is None:
            response = self.request(caller, "GET", "/v1/models")
            name = dig(_parse(response.text), "data", 0, "id")
            if not isinstance(name, str):
                remedy = f"Check {caller.name}'s key." if response.status_code == 401 else "Pass --model."
                raise Failure(f"/v1/models gave {response.status_code} and no model. {remedy}")
            self.model = name
        return self.model

    def request(self, caller: Caller, method: str, path: str, body: Json | None = None) -> httpx.Response:
        with self._exchange(caller, method, path, body, {}) as (response, _):
            response.read()
        return response

    def ask(self, caller: Caller, case: Case, prompt: str) -> Sample:
        body = case.api.body(self.find_model(caller), prompt, case.mode)
        headers: dict[str, str] = {}
        for name in case.carriers:
            more_body, more_headers = CARRIERS[name](self._salt)
            body |= more_body
            headers |= more_headers
        cached = first_token = None
        with self._exchange(caller, "POST", case.api.path, body, headers) as (response, started):
            if response.status_code != 200:
                raise Failure(f"{caller.name} got status {response.status_code}", response.status_code)
            for event in [_parse(response.read())] if case.mode is Mode.WHOLE else _events(response):
                if dig(event, "error") or dig(event, "response", "error") or not isinstance(event, dict):
                    raise Failure(f"{caller.name} got a 200 that holds an error, or no JSON")
                if first_token is None and (case.mode is Mode.WHOLE or has_token(event)):
                    first_token = perf_counter()
                if (count := case.api.cached(event)) is not None:
                    cached = count
        if first_token is None:
            raise Failure(f"{caller.name} got a stream without a token")
        return Sample(cached, round((first_token - started) * 1000, 3), response.headers.get("x-cache-scope"))

    @contextmanager
    def _exchange(
        self, caller: Caller, method: str, path: str, body: Json | None, headers: dict[str, str]
    ) -> Iterator[tuple[httpx.Response, float]]:
        client = self._client(caller)
        if path == "/v1/messages":
            headers = headers | {"anthropic-version": "2023-06-01"} | ({"x-api-key": caller.key} if caller.key else {})
        try:
            for tries_left in reversed(range(_RATE_LIMIT_TRIES)):
                self.requests += 1
                self._on_request()
                started = perf_counter()
                with client.stream(method, self.url + path, json=body, headers=headers) as response:
                    if response.status_code != 429 or not tries_left:
                        yield response, started
                        return
                wait = response.headers.get("retry-after", "")
                sleep(min(int(wait), 60) if wait.isdecimal() else 1)
        except httpx.RequestError as error:
            hint = " Pass its CA with --ca." if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise Failure(f"{caller.name} got no reply: {cause}.{hint}") from None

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
                verify=context, headers=headers, timeout=httpx.Timeout(300, connect=10), trust_env=False
            )
            self._clients[caller] = self.enter_context(client)
        return self._clients[caller]


def _parse(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _events(response: httpx.Response) -> Iterator[object]:
    for line in response.iter_lines():
        if line.startswith("data:") and line[5:].strip() != "[DONE]":
            yield _parse(line[5:])
