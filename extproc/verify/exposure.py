"""The ways around the salt. Each request here is harmless even where it gets through."""

import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import httpx

from extproc.common.address import Address
from extproc.isolation.endpoints import UNSAFE
from extproc.verify.apis import APIS, Case, Mode
from extproc.verify.caller import NOBODY, Caller
from extproc.verify.optional_apis import OPTIONAL_APIS
from extproc.verify.prompts import nonce
from extproc.verify.results import Check, Verdict
from extproc.verify.survey import Model
from extproc.verify.target import Failure, Reply, Target

_QUOTED_SALT = re.compile(rb"""cache_salt\\*["']?\s*[:=]\s*\\*["']""")
_SECONDS = 3
_ENGINE_ROUTES = dict.fromkeys(
    [
        *(("POST", api.path) for api in (*APIS, *OPTIONAL_APIS)),
        *(("POST", path) for path in ("/pooling", "/classify", "/score", "/rerank", "/tokenize")),
        ("GET", "/v1/models"),
        *UNSAFE,
    ]
)


def requests(model: Model) -> int:
    return 3 * len(model.generation or model.optional) + 2 + len(UNSAFE)


def ways_around(target: Target, caller: Caller, model: Model) -> Iterator[Check]:
    cases = model.generation or model.optional
    yield _keyless(target, cases, caller.certificate is not None)
    yield _closed_endpoints(target, caller, model.name)
    yield _quoted_salt(target, caller, cases)


def unsalted(target: Target, callers: Sequence[Caller]) -> list[Check]:
    """A leak, if saltgate itself says that a tenant has no salt. That counts even where the tenants never met."""
    names = [caller.name for caller in callers if "none" in target.scopes.get(caller, ())]
    detail = f"x-cache-scope is none for {' and '.join(names)}, so their prompts share a cache with all unsalted ones."
    return [Check("both tenants are salted", Verdict.LEAK, detail)] if names else []


def _keyless(target: Target, cases: Sequence[Case], by_certificate: bool) -> Check:
    name = "a request without a key is refused"
    for case in cases:
        path, body = case.api.path, case.api.body(case.model, case.api.fresh(1), Mode.WHOLE)
        try:
            status = target.request(NOBODY, "POST", path, body).status
        except Failure:
            if by_certificate:  # the refusal is in the TLS handshake
                continue
            raise
        if 200 <= status < 300:
            return Check(name, Verdict.LEAK, f"{path} served a request that had no credentials.")
        if status >= 500 or status == 429:
            return Check(name, Verdict.INCONCLUSIVE, f"{path} gave status {status}, which is no clear refusal.")
    return Check(name, Verdict.ISOLATED, "Each endpoint that was tested refused a request that had no credentials.")


def _quoted_salt(target: Target, caller: Caller, cases: Sequence[Case]) -> Check:
    name = "no error quotes a cache_salt"
    for case in cases:
        # We send no salt, so any that comes back is the front end's.
        for body in ({"model": case.model}, case.api.body(case.model, 7, Mode.WHOLE)):
            if _QUOTED_SALT.search(target.request(caller, "POST", case.api.path, body).content):
                return Check(name, Verdict.LEAK, f"An error from {case.api.path} shows the tenant its secret salt.")
    return Check(name, Verdict.ISOLATED, f"None of the replies to {2 * len(cases)} invalid requests showed a salt.")


def _closed_endpoints(target: Target, caller: Caller, model: str) -> Check:
    mark = nonce()

    def call(method: str, path: str) -> Reply:
        body = {"model": model} if method == "POST" else None
        return target.request(caller, method, path.format(id=f"resp_{mark}"), body)

    @cache
    def page_outside_the_api(method: str) -> Reply:
        return call(method, "/nowhere/{id}")

    # Front ends refuse in different ways, so a path that can't exist shows what closed looks like here.
    nowhere = {method: call(method, "/v1/nowhere/{id}") for method in ("GET", "POST")}
    opened, unclear = [], []
    for method, path in UNSAFE:
        reply, closed = call(method, path), nowhere[method]
        status = reply.status
        if status == 200 and reply.content and reply == page_outside_the_api(method):
            continue  # a website on the same host, which has one page for every path
        # vLLM's 404 names the id.
        was_looked_up = mark.encode() in reply.content and mark.encode() not in closed.content
        if 200 <= status < 300 or was_looked_up or (status in (400, 422) and status != closed.status):
            opened.append(path)
        elif status not in (400, 401, 403, 404, 405, 422, 501):
            unclear.append(f"{path} ({status})")
    name, kind = "unsafe endpoints are closed", "that ignore or reveal the salt, or show what others do"
    if opened:
        return Check(name, Verdict.LEAK, f"A tenant can call endpoints {kind}: {', '.join(opened)}.")
    if unclear:
        return Check(name, Verdict.INCONCLUSIVE, f"These were neither served nor refused: {', '.join(unclear)}.")
    return Check(name, Verdict.ISOLATED, f"A tenant reached none of vLLM's {len(UNSAFE)} endpoints {kind}.")


def closed_port(address: Address) -> Check:
    name = f"{address} is closed"
    try:
        socket.create_connection((address.host, address.port), timeout=_SECONDS).close()
    except (socket.gaierror, UnicodeError):
        return Check(name, Verdict.INCONCLUSIVE, "The name does not resolve here. Give the address.")
    except OSError as error:
        cause = error.strerror or f"no answer in {_SECONDS} s"
        return Check(name, Verdict.ISOLATED, f"No connection could be made from where the audit ran: {cause}.")
    for scheme in ("http", "https"):
        with suppress(httpx.HTTPError):
            if not (opened := _not_guarded(f"{scheme}://{address}")):
                detail = (
                    f"It takes connections, but asked for a key (status 401) on all {len(_ENGINE_ROUTES)} routes tried."
                )
                return Check(name, Verdict.ISOLATED, detail)
            return Check(name, Verdict.LEAK, f"It takes connections, and asks for no key on {', '.join(opened)}.")
    return Check(name, Verdict.LEAK, "It takes connections, and was not seen to ask for a key.")


def _not_guarded(url: str) -> list[str]:
    """The routes there that ask for no key. No credentials are sent, so the port's certificate doesn't matter."""
    opened = []
    with httpx.Client(base_url=url, verify=False, timeout=_SECONDS, trust_env=False) as client:
        for method, path in _ENGINE_ROUTES:
            with client.stream(method, path.format(id="resp_0"), json={} if method == "POST" else None) as response:
                if response.status_code != 401:
                    opened.append(path)
    return opened
