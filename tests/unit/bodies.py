"""Random JSON bodies that lean towards the names which the rules care about."""

import json

from hypothesis import strategies as st

DROPPED = ["cache_salt", "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "request_id"]
NESTED = ["uuid", "content", "output", "reasoning", "reasoning_content", "cache_salt", "input", "type"]
TOP = [*DROPPED, "messages", "input", "query", "documents", "tools", "nvext", "uuid", "store", "use_beam_search"]
RARE = ["previous_response_id", "background", "data", "Cache_Salt", "model", "system", "prompt_cache_key"]
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/pooling", "/v1/rerank"]

texts = st.text(max_size=6) | st.sampled_from(['"uuid"', "uuid", "\\", "\\u0075uid", "{[,:", "é🙂"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
odd_scalars = st.sampled_from([float("nan"), float("-inf"), "cut \ud83d", "\udc00", 2**64 + 1, -(10**40), -0.0])


def documents(leaves=scalars | odd_scalars):
    def containers(children):
        names = st.sampled_from(NESTED) | st.sampled_from(NESTED[:2]) | texts
        return st.lists(children, max_size=3) | st.dictionaries(names, children, max_size=4)

    def nested(children):
        return st.lists(children, min_size=1, max_size=2) | st.dictionaries(
            st.sampled_from(NESTED), children, min_size=1, max_size=2
        )

    values = st.recursive(leaves, containers, max_leaves=6)
    media = st.recursive(st.fixed_dictionaries({"uuid": leaves}), nested, max_leaves=3)
    aimed = {
        "messages": media,
        "documents": media,
        "tools": media,
        "nvext": st.fixed_dictionaries({"cache_salt": leaves, "a": leaves}),
    }
    anything = st.dictionaries(st.sampled_from(TOP * 2 + RARE) | texts, values, max_size=4)
    return st.builds(dict.__or__, st.fixed_dictionaries({}, optional=aimed), anything)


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

# Where two JSON parsers are apt to differ, by the path that each body must take. Whatever `make fuzz` finds goes here.
FAST = [
    b'{"prompt":"\x7f"}',
    b'{"a":1e400}',
    *(b'{"messages":[{"uuid":1,"a":"%s"}]}' % text for text in (rb"\ud83d\ude00", rb"\u0000\/")),
    *(
        template % number
        for template in (b'{"a":%s}', b'{"nvext":{"cache_salt":1,"a":%s}}')
        for number in (b"1e-400", b"-0", b"-0.0", b"1E+2", b"4.9e-324", b"-" + b"9" * 19, b"9" * 1000)
    ),
    *(
        b'{"messages":[{"%s":1}]}' % name
        for name in (rb"\u0075uid", rb"uu\u0069d", rb"uui\u0064", rb"\\u0075uid", b"UUID")
    ),
    rb'{"messages":[{"\u0063ontent":[{"uuid":1}],"content":"x"}],"m\u0065ssages":[{"uuid":2}]}',
]
FOR_THE_REFERENCE = [
    b'{"prompt":"\xed\xa0\xbd"}',
    *(b'{"messages":[{"uuid":1,"a":"%s"}]}' % text for text in (rb"\ud83d", rb"\ude00\ud83d")),
    b'{"nvext":{"cache_salt":1,"a":1e400}}',
    b'{"a":NaN,"cache_salt":"x"}',
    *(b'{"%s":[%s]}' % (b"a" * offset, b"1" * 4300) for offset in (1, 1017, 1018, 1019)),
]
NOT_JSON = [
    *(b'{"prompt":"%s"}' % text for text in (b"\xff", b"\xc0\xaf", b"\x00", rb"\x", rb"\u12")),
    *(template % number for template in (b'{"a":%s}', b'{"nvext":{"a":%s}}') for number in (b"1.", b"01", b"+1")),
    *(b'{"%s":[%s]}' % (b"a" * offset, b"1" * 4301) for offset in (1, 1017, 1018, 1019)),
    b'{"a":"\xff","a":1}',
    b'{"a":1,}',
    b'{"a":[1,]}',
    b'\x0c{"a":1}',
    b'{"a":1}\x00',
    b'{"a":1}{"cache_salt":"x"}',
]
TRICKY = FAST + FOR_THE_REFERENCE + NOT_JSON
