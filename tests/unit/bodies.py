"""Random JSON bodies that lean towards the names which the rules care about."""

import json

from hypothesis import strategies as st

DROPPED = ["cache_salt", "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "request_id"]
NESTED = ["uuid", "content", "output", "reasoning", "reasoning_content", "cache_salt", "input", "type"]
TOP = [*DROPPED, "messages", "input", "query", "documents", "tools", "nvext", "uuid", "store", "use_beam_search"]
RARE = ["previous_response_id", "background", "data", "Cache_Salt"]
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/pooling", "/v1/rerank"]

texts = st.text(max_size=6) | st.sampled_from(['"uuid"', "uuid", "\\", "\\u0075uid", "{[,:", "é🙂"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
odd_scalars = st.sampled_from([float("nan"), float("-inf"), "cut \ud83d", "\udc00", 2**64 + 1, -(10**40), -0.0])


def documents(leaves=scalars | odd_scalars):
    def containers(children):
        names = st.sampled_from(NESTED) | st.sampled_from(NESTED[:2]) | texts
        return st.lists(children, max_size=3) | st.dictionaries(names, children, max_size=4)

    media = st.fixed_dictionaries({"content": st.lists(st.fixed_dictionaries({"uuid": leaves}), max_size=2)})
    values = st.recursive(leaves | media, containers, max_leaves=8)
    return st.dictionaries(st.sampled_from(TOP * 2 + RARE) | st.sampled_from(["messages"]) | texts, values, max_size=6)


@st.composite
def spelled(draw, value):
    """One of the many ways to write `value`: with escapes, white space, and earlier duplicates of its keys."""
    space = draw(st.sampled_from(["", "", " ", "\r\n\t"]))
    if isinstance(value, dict):
        pairs = [(name, draw(st.sampled_from([None, {"uuid": 1}]))) for name in value if draw(st.integers(0, 9)) == 9]
        members = [f"{draw(spelled(name))}{space}:{draw(spelled(item))}" for name, item in [*pairs, *value.items()]]
        return "{" + space + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + f",{space}".join(draw(spelled(item)) for item in value) + space + "]"
    if isinstance(value, str) and value.isascii() and value and draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, len(value) - 1))
        return json.dumps(value[:at])[:-1] + f"\\u{ord(value[at]):04X}" + json.dumps(value[at + 1 :])[1:]
    return json.dumps(value, ensure_ascii=draw(st.booleans()))


def encoded(texts, encodings=("utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le")):
    return st.builds(lambda text, encoding: text.encode(encoding, "surrogatepass"), texts, st.sampled_from(encodings))


bodies = encoded((documents() | documents() | scalars).flatmap(spelled))
