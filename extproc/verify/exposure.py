"""The ways around the salt. Each request here is harmless even where it gets through."""

import re
import socket
from collections.abc import Sequence

from extproc.address import Address
from extproc.isolation.endpoints import UNSAFE
from extproc.verify.apis import Case, Mode
from extproc.verify.prompts import nonce
from extproc.verify.results import Check, Verdict
from extproc.verify.target import NOBODY, Caller, Failure, Target

_QUOTED_SALT = re.compile(rb"""cache_salt\\*["']?\s*[:=]\s*\\*["']""")


def requests(apis: int) -> int:
    return 3 * apis + 2 + len(UNSAFE)


def unsalted(target: Target, callers: Sequence[Caller]) -> list[Check]:
    """saltgate's own word counts even where the tenants never met."""
    names = [caller.name for caller in callers if "none" in target.scopes.get(caller, ())]
    detail = f"x-cache-scope is none for {' and '.join(names)}, so their prompts share a cache with all unsalted ones"
    return [Check("both tenants are salted", Verdict.LEAK, detail)] if names else []


def keyless(target: Target, cases: Sequence[Case], by_certificate: bool) -> Check:
    name = "a request without a key is refused"
    for api, model in ((case.api, case.model or target.model or "") for case in cases):
        try:
            body = api.body(model, api.fresh(1), Mode.WHOLE)
            status = target.request(NOBODY, "POST", api.path, body).status
        except Failure:
            if by_certificate:  # the refusal is in the TLS handshake
                continue
            raise
        if 200 <= status < 300:
            return Check(name, Verdict.LEAK, f"{api.path} served it")
        if status >= 500 or status == 429:
            return Check(name, Verdict.INCONCLUSIVE, f"{api.path} gave status {status}")
    return Check(name, Verdict.ISOLATED, "refused on each endpoint")


def quoted_salt(target: Target, caller: Caller, cases: Sequence[Case]) -> Check:
    name = "no error quotes a cache_salt"
    for api, model in ((case.api, case.model or target.model or "") for case in cases):
        # We send no salt, so any that comes back is the front end's.
        for body in ({"model": model}, api.body(model, 7, Mode.WHOLE)):
            if _QUOTED_SALT.search(target.request(caller, "POST", api.path, body).content):
                return Check(name, Verdict.LEAK, f"an error from {api.path} does")
    return Check(name, Verdict.ISOLATED, f"none in the replies to {2 * len(cases)} invalid requests")


def closed_endpoints(target: Target, caller: Caller) -> Check:
    mark = nonce()

    def call(method: str, path: str) -> tuple[int, bool]:
        body = {"model": target.model} if method == "POST" else None
        response = target.request(caller, method, path.format(id=f"resp_{mark}"), body)
        return response.status, mark.encode() in response.content

    # Front ends refuse in different ways, so a path that can't exist shows what closed looks like here.
    nowhere = {method: call(method, "/v1/nowhere/{id}") for method in ("GET", "POST")}
    opened, unclear = [], []
    for method, path in UNSAFE:
        status, quotes_id = call(method, path)
        closed_status, closed_quotes_id = nowhere[method]
        if (
            200 <= status < 300
            or (quotes_id and not closed_quotes_id)
            or (status in (400, 422) and status != closed_status)
        ):  # vLLM's 404 names the id that it looked up
            opened.append(path)
        elif status not in (400, 401, 403, 404, 405, 422, 501):
            unclear.append(f"{path} ({status})")
    name = "unsafe endpoints are closed"
    if opened:
        return Check(name, Verdict.LEAK, f"open: {', '.join(opened)}")
    if unclear:
        return Check(name, Verdict.INCONCLUSIVE, f"neither served nor refused: {', '.join(unclear)}")
    return Check(name, Verdict.ISOLATED, f"all {len(UNSAFE)} are")


def closed_port(address: Address) -> Check:
    name = f"{address} is closed"
    try:
        socket.create_connection((address.host, address.port), timeout=3).close()
    except (socket.gaierror, UnicodeError):
        return Check(name, Verdict.INCONCLUSIVE, "the name does not resolve here: give the address")
    except OSError as error:
        return Check(name, Verdict.ISOLATED, error.strerror or "no answer in 3 s")
    return Check(name, Verdict.LEAK, "it accepted a connection")
