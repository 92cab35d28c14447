"""The usual alternative: a FastAPI and httpx proxy that sets the salt. It applies few of the other rules."""

import base64
import hashlib
import hmac
import json
import os

import httpx
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

app = FastAPI()
engine = httpx.AsyncClient(base_url=os.environ["ENGINE_URL"], timeout=None, trust_env=False)
SECRET = os.urandom(32)
TENANTS = {hashlib.sha256(os.environ["KEY"].encode()).hexdigest(): "acme"}


@app.post("/v1/{path:path}")
async def forward(path: str, request: Request) -> StreamingResponse:
    key = request.headers.get("authorization", "").removeprefix("Bearer ")
    if (tenant := TENANTS.get(hashlib.sha256(key.encode()).hexdigest())) is None:
        raise HTTPException(401)
    body = json.loads(await request.body())
    body.pop("kv_transfer_params", None)
    digest = hmac.digest(SECRET, f"v1|prod|tenant|{tenant}".encode(), "sha256")
    body["cache_salt"] = base64.urlsafe_b64encode(digest).decode().rstrip("=")
    upstream = engine.build_request(
        "POST", f"/v1/{path}", content=json.dumps(body), headers={"content-type": "application/json"}
    )
    reply = await engine.send(upstream, stream=True)
    media_type = reply.headers.get("content-type")
    return StreamingResponse(
        reply.aiter_raw(), reply.status_code, media_type=media_type, background=BackgroundTask(reply.aclose)
    )
