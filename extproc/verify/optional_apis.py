"""The probes for what not every deployment serves or caches. Only the clock can judge most of them."""

import base64
import io
import json
from collections.abc import Callable

from PIL import Image

from extproc.verify.apis import APIS, Api, Json
from extproc.verify.prompts import Prompts, nonce, shuffler

GRAMMARS = "schemas"
GRAMMAR_REMEDY = "The tenants share vLLM's cache of compiled schemas. Install saltgate's plugin in vLLM to separate it."
_SIDE, _BLOCKS = 448, 14


def _png(_words: int) -> str:
    """Random blocks of colour: a large picture in a small file."""
    blocks = Image.frombytes("RGB", (_BLOCKS, _BLOCKS), shuffler.randbytes(3 * _BLOCKS**2))
    blocks.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _schema(_words: int) -> str:
    fields = {f"f{nonce()}": {"type": "string", "pattern": f"^{nonce()}[a-z]{{1,8}}$"} for _ in range(12)}
    return json.dumps({"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False})


def _with_image(api: Api, text_type: str, part: Callable[[str], Json]) -> Api:
    def fields(image: str) -> Json:
        # New words come first each time, so that the prefix cache helps nobody and only the media cache can show.
        content = [{"type": text_type, "text": Prompts(8).fresh()}, part(image)]
        return api.fields([{"role": "user", "content": content}] if api.name == "responses" else content)

    return Api(f"images on {api.name}", api.path, fields, make=_png, noun="an image")


def _with_schema(schema: object) -> Json:
    form = {"type": "json_schema", "json_schema": {"name": "audit", "schema": json.loads(str(schema))}}
    return _CHAT.fields(Prompts(8).fresh()) | {"response_format": form}


def _url(image: str) -> str:
    return f"data:image/png;base64,{image}"


_CHAT, _, _RESPONSES, _MESSAGES = APIS
IMAGE_APIS = (
    _with_image(_CHAT, "text", lambda image: {"type": "image_url", "image_url": {"url": _url(image)}}),
    _with_image(
        _RESPONSES, "input_text", lambda image: {"type": "input_image", "image_url": _url(image), "detail": "auto"}
    ),
    _with_image(
        _MESSAGES,
        "text",
        lambda image: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}},
    ),
)
OPTIONAL_APIS = (
    *IMAGE_APIS,
    Api(GRAMMARS, _CHAT.path, _with_schema, make=_schema, noun="a schema"),
    Api(
        "batch",
        f"{_CHAT.path}/batch",
        lambda text: {"messages": [_CHAT.fields(text)["messages"]], "max_tokens": 1},
        _CHAT.count,
    ),
    Api("embeddings", "/v1/embeddings", lambda text: {"input": text}),
    Api("scoring", "/v1/rerank", lambda text: {"query": text, "documents": ["yes"]}),
)
