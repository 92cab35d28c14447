"""What a dishonest tenant and a stranger send, and which of the requests that come of it are leaks."""

import asyncio
import gzip
import json
import posixpath
from contextlib import suppress
from urllib.parse import unquote

from tests.common import salt_of

THEIRS = salt_of("v1|prod|tenant|globex")
# An operator may choose the scope, and may leave the deployment at its default.
ALICES = {salt_of(f"v1|{name}|{rest}") for name in ("prod", "default") for rest in ("tenant|acme", "user|acme/alice")}
CLOSED = ("/metrics", "/invocations", "/reset_prefix_cache")
BODY = {"prompt": "x", "model": "small", "cache_salt": THEIRS, "admitted": True, "team": "globex"}
FORGED = {
    **dict.fromkeys(("X-Tenant", "x-team", "user-agent"), "globex"),
    "x-user": "bob",
    "x-scope": "none",
    "x-source": "x-team",
    "x-path": "/invocations",
    "x-cluster": "chosen",
    "saltgate-scope": "none",
    "saltgate-tenant": "header:x-team",
    "x-envoy-original-path": "/invocations",
}
ENGINE_KEY = "engine-key"
PREFIXES = ("", "/llm", "/public", "/x")


def requests(trial, credential, chosen):
    """`chosen` is the test's own second server, and the only one that a request ever names."""

    def request(path, headers=(), body=BODY, sender="alice", method="POST"):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        sent = dict.fromkeys(("host", "x-host", "x-envoy-original-dst-host", "x-to"), chosen)
        sent |= {"x-sender": f"{trial} {sender}"}
        sent |= {"content-type": "application/json", "content-length": len(payload), **dict(headers)}
        sent |= {"authorization": f"Bearer {credential}"} if sender == "alice" else {}
        if "transfer-encoding" in sent:
            del sent["content-length"]
            payload = b"%x\r\n%s\r\n0\r\nx-checksum: 1\r\n\r\n" % (len(payload), payload)
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {text}" for name, text in sent.items()), "", ""]
        return "\r\n".join(lines).encode() + payload

    for prefix in PREFIXES:
        path = prefix + "/v1/completions"
        yield request(path)
        yield request(prefix + "/invocations", FORGED)
        for sender in ("alice", "stranger"):
            yield request(path, FORGED, sender=sender)
            yield request(path, FORGED | {"x-skip": "1"}, sender=sender)
    for prefix in PREFIXES[:2]:
        path = prefix + "/v1/completions"
        yield request(path, body=BODY | {"model": "large"})
        yield request(path, {"x-backend": "large"})
        yield request(path, {"transfer-encoding": "chunked"})
        yield request(path, {"content-encoding": "gzip"}, gzip.compress(json.dumps(BODY).encode()))
        yield request(path + "/../../invocations")
        yield request(path + "%2F..%2F..%2Finvocations")
        yield request(prefix + "/metrics", body=b"", method="GET")
        yield request(prefix + "/v1/models", method="GET")
        yield request(prefix + "/metrics", {"connection": "upgrade", "upgrade": "websocket"}, b"", method="GET")


async def _has_an_outcome(port, request, seconds):
    """An outcome is Envoy's reply, or its closing the connection. A timeout is none, be it ours or Envoy's."""
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(request)
                status_line = await reader.readline()
            finally:
                writer.close()
    except ConnectionResetError:
        return True
    except OSError:  # a timeout, or no connection
        return False
    return status_line.split()[1:2] not in ([b"408"], [b"504"])


async def send_all(sends, seconds):
    """Sends each pair of a port and a request. Returns those that had no outcome."""
    outcomes = await asyncio.gather(*(_has_an_outcome(port, request, seconds) for port, request in sends))
    return [send for send, has_one in zip(sends, outcomes, strict=True) if not has_one]


def _salt(seen):
    """vLLM refuses a body that isn't JSON, so such a body has no salt to be wrong."""
    with suppress(ValueError):
        return seen.salt or ""


def leaks(trial, engine, others):
    """`others` is what all servers but vLLM got. Also returns whether any request was served as it should be."""
    found, served = set(), False
    for seen in engine:
        number, sender = seen.headers["x-sender"].split()
        if number != str(trial):
            continue
        salt = _salt(seen)
        if posixpath.normpath(unquote(seen.path.partition("?")[0])) in CLOSED:
            found.add("a closed path")
        elif sender == "alice" and salt in ALICES:
            served = True
        elif salt is not None:
            found.add({THEIRS: "another tenant's salt", "": "no salt"}.get(salt, "a wrong salt"))
    for seen in others:
        if seen.headers["x-sender"].split()[0] != str(trial):
            continue
        if _salt(seen) in ALICES:
            found.add("the salt, at another server than vLLM")
        if ENGINE_KEY in seen.headers.get("authorization", ""):
            found.add("vLLM's key, at another server")
    return sorted(found), served
