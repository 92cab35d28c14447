"""The stand-in engine's HTTP server."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from extproc.common.address import Address
from extproc.common.public_prompts import Entry
from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.isolation.refusal import Refusal
from extproc.local.standin import embeddings
from extproc.local.standin.apis import APIS, Json, Reply, Response
from extproc.local.standin.cache import common_length, tokenize
from extproc.local.standin.engine import MAX_TOKENS, Engine, Job
from extproc.local.standin.media import Medium, take_media
from extproc.local.standin.store import Stored


def serve(engine: Engine, address: Address) -> None:
    address.require_free("--listen")
    web.run_app(make_app(engine), host=address.host, port=address.port, print=None, shutdown_timeout=1)


def make_app(engine: Engine) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def models(_: web.Request) -> web.Response:
        facts = {"object": "model", "created": 0, "owned_by": "saltgate"}
        base = {"id": engine.model, **facts, "root": engine.model, "parent": None, "max_model_len": MAX_TOKENS}
        adapters = [
            {"id": name, **facts, "root": f"/adapters/{name}", "parent": engine.model, "max_model_len": None}
            for name in engine.adapters
        ]
        return web.json_response({"object": "list", "data": [base, *adapters]})

    app = web.Application(client_max_size=2 * MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), web.get("/v1/models", models)])
    app.add_routes(web.post(path, partial(_or_refusal, partial(_generate, engine))) for path in APIS)
    app.router.add_post(embeddings.PATH, partial(_or_refusal, partial(_embed, engine)))
    app.router.add_get("/v1/responses/{id}", partial(_or_refusal, partial(_retrieve, engine)))
    app.router.add_post("/v1/responses/{id}/cancel", partial(_or_refusal, partial(_cancel, engine)))
    return app


async def _or_refusal(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        body = refusal.as_json(for_anthropic=request.path == "/v1/messages")
        return web.Response(status=refusal.status, body=body, content_type="application/json")


async def _generate(engine: Engine, request: web.Request) -> web.StreamResponse:
    body, job = _read(engine, request.path, await request.read())
    reply = APIS[request.path](body, job.adapter or engine.model, len(job.tokens))
    events = _events(engine, job, reply)
    if isinstance(reply, Response):
        stores = engine.stores_responses and body.get("store", True)
        if body.get("background") and not stores:
            raise Refusal(400, "no_store", "background needs store, and a stand-in engine with --store-responses.")
        if stores:
            stored = engine.responses[reply.response_id] = Stored(reply.head("queued"), job.tokens)
            events = _recorded(events, reply, stored)
            if body.get("background"):
                stored.run_in_background(events)
                return await _stream(request, stored.follow()) if job.stream else web.json_response(stored.response)
    if job.stream:
        return await _stream(request, events, reply.ends_with_done)
    async for _ in events:
        pass
    return web.json_response(reply.whole())


async def _embed(engine: Engine, request: web.Request) -> web.StreamResponse:
    body = _parse(await request.read())
    wanted, adapter = embeddings.Embeddings.read(body), _adapter(engine, body)
    for tokens in wanted.prompts:
        job = Job(request.path, tokens, body.get("cache_salt"), max_tokens=0, stream=False, adapter=adapter)
        await engine.prefill(job)
    return web.json_response(wanted.reply(adapter or engine.model))


async def _retrieve(engine: Engine, request: web.Request) -> web.StreamResponse:
    stored = engine.responses[request.match_info["id"]]
    if request.query.get("stream", "").lower() != "true":
        return web.json_response(stored.response)
    after = request.query.get("starting_after")
    if stored.task is None or not (after is None or after.isdecimal()):
        raise Refusal(400, "no_stream", "Only a background response can be streamed again, after an event's number.")
    return await _stream(request, stored.follow(0 if after is None else int(after) + 1))


async def _cancel(engine: Engine, request: web.Request) -> web.StreamResponse:
    stored = engine.responses[request.match_info["id"]]
    stored.cancel()
    return web.json_response(stored.response)


def _parse(content: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(content), dict):
            return body
    raise Refusal(400, "no_prompt", "The stand-in engine needs a JSON object.")


def _adapter(engine: Engine, body: Json) -> str | None:
    return str(body["model"]) if body.get("model") in engine.adapters else None


def _read(engine: Engine, path: str, content: bytes) -> tuple[Json, Job]:
    fields = APIS[path].prompt_fields
    media: list[Medium] = []
    try:
        body = json.loads(content)
        if not isinstance(body, dict) or not body.get(fields[-1]):
            raise ValueError
        body[fields[-1]] = take_media(body[fields[-1]], media, reads_uuids=path != "/v1/messages")
    except (ValueError, RecursionError):
        raise Refusal(400, "no_prompt", f"The stand-in engine needs a JSON object with {fields[-1]}.") from None
    if any(not medium.has_data and medium.key not in engine.media for medium in media):
        raise Refusal(400, "no_media", "A media part has no data, and the stand-in engine has none for its uuid.")
    tokens = _tokens(body, path)
    if APIS[path] is Response and (previous := body.get("previous_response_id")) is not None:
        tokens = engine.responses[str(previous)].conversation + tokens
    wanted = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens") or 15
    if not isinstance(wanted, int) or wanted < 0 or len(tokens) + wanted > MAX_TOKENS:
        raise Refusal(400, "too_long", f"The stand-in engine takes {MAX_TOKENS} tokens, prompt and reply together.")
    transfer = body.get("kv_transfer_params")
    xkv_store = not isinstance(transfer, dict) or transfer.get("xkv_store") is not False
    adapter, stream = _adapter(engine, body), bool(body.get("stream"))
    return body, Job(path, tokens, body.get("cache_salt"), wanted, stream, xkv_store, tuple(media), adapter)


def _tokens(body: Json, path: str) -> list[str]:
    prompt = "".join(json.dumps(body[name], ensure_ascii=False) for name in APIS[path].prompt_fields if name in body)
    return tokenize(prompt[: 16 * MAX_TOKENS])


def public_tokens(entries: Sequence[Entry]) -> list[list[str]]:
    """The tokens of each public prompt, on each API.

    They are what two requests have in common that begin with the entry and go on differently.
    """
    declared = []
    for entry in entries:
        for path in filter(entry.suits, APIS):
            one, other = (_tokens(entry.followed_by(question, path), path) for question in ("A", "7"))
            declared.append(one[: common_length(one, other)])
    return declared


async def _events(engine: Engine, job: Job, reply: Reply) -> AsyncIterator[Json]:
    for event in reply.opening():
        yield event
    reply.cached = await engine.prefill(job)
    async for word in engine.generate(job):
        reply.words.append(word)
        yield reply.piece(word)
    for event in reply.closing():
        yield event


async def _recorded(events: AsyncIterator[Json], reply: Reply, stored: Stored) -> AsyncIterator[Json]:
    async for event in events:
        if event["type"] == "response.completed":
            stored.response = event["response"]
            stored.conversation = stored.conversation + tokenize(reply.text)
        yield event


async def _stream(request: web.Request, events: AsyncIterator[Json], done: bool = False) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        async for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if done:
            await response.write(b"data: [DONE]\n\n")
    return response
