"""The stand-in engine's HTTP server."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from aiohttp import web

from extproc.address import Address
from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.isolation.refusal import Refusal
from extproc.local.standin.apis import APIS, Json, Reply
from extproc.local.standin.cache import tokenize
from extproc.local.standin.engine import MAX_TOKENS, MODEL, Engine, Job


def serve(engine: Engine, address: Address) -> None:
    address.require_free("--listen")
    web.run_app(make_app(engine), host=address.host, port=address.port, print=None, shutdown_timeout=1)


def make_app(engine: Engine) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def models(_: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "saltgate"}
        return web.json_response({"object": "list", "data": [model]})

    app = web.Application(client_max_size=2 * MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), web.get("/v1/models", models)])
    app.add_routes(web.post(path, partial(_generate, engine)) for path in APIS)
    return app


async def _generate(engine: Engine, request: web.Request) -> web.StreamResponse:
    try:
        body, job = _read(request.path, await request.read())
    except Refusal as refusal:
        return web.Response(status=400, body=refusal.as_json(request.path.encode()), content_type="application/json")
    reply = APIS[request.path](body, len(job.tokens))
    if not job.stream:
        reply.cached = await engine.prefill(job)
        reply.words = [word async for word in engine.generate(job)]
        return web.json_response(reply.whole())

    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        await _stream(engine, job, reply, response)
    return response


def _read(path: str, content: bytes) -> tuple[Json, Job]:
    fields = APIS[path].prompt_fields
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or not body.get(fields[-1]):
        raise Refusal(400, "no_prompt", f"The stand-in engine needs a JSON object with {fields[-1]}.")
    prompt = "".join(json.dumps(body[name], ensure_ascii=False) for name in fields if name in body)
    tokens = tokenize(prompt[: 16 * MAX_TOKENS])
    wanted = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens") or 15
    if not isinstance(wanted, int) or wanted < 0 or len(tokens) + wanted > MAX_TOKENS:
        raise Refusal(400, "too_long", f"The stand-in engine takes {MAX_TOKENS} tokens, prompt and reply together.")
    transfer = body.get("kv_transfer_params")
    xkv_store = not isinstance(transfer, dict) or transfer.get("xkv_store") is not False
    return body, Job(path, tokens, body.get("cache_salt"), wanted, bool(body.get("stream")), xkv_store)


async def _stream(engine: Engine, job: Job, reply: Reply, response: web.StreamResponse) -> None:
    async def send(events: Iterable[Json]) -> None:
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    await send(reply.opening())
    reply.cached = await engine.prefill(job)
    async for word in engine.generate(job):
        reply.words.append(word)
        await send([reply.piece(word)])
    await send(reply.closing())
    if reply.ends_with_done:
        await response.write(b"data: [DONE]\n\n")
