"""The Lua scripts that saltgate ships, known by their whole text. check reads no other script."""

from hashlib import sha256

from extproc.envoy import shipped
from extproc.envoy.message import Extension
from extproc.envoy.model.filters import Lua, LuaPerRoute

_USAGE_OF_0_2_0 = "2c800bcff483f61cf6a82fb81e52bd82670522ee3fae31cce41a8e4077fefddc"  # as _digest gives it


def is_gate(config: Extension) -> bool:
    lua = Lua.of(config)
    return _is_gate(lua.default_source_code.inline_string or lua.inline_code)


def are_ours(config: Extension) -> bool:
    """Whether all the scripts of a filter or an override are ours. One in a file has no text here, and so isn't."""
    lua = Lua.of(config)
    sources = (lua.default_source_code, *lua.source_codes.values(), LuaPerRoute.of(config).source_code)
    scripts = [*filter(None, [lua.inline_code]), *(source.inline_string for source in sources if source)]
    others = [_digest(shipped.USAGE_SCRIPT), _USAGE_OF_0_2_0, _digest(shipped.LOOKUP_SCRIPT)]
    return all(_is_gate(script) or _digest(script) in others for script in scripts)


def is_lookup(config: Extension) -> bool:
    return _lines(Lua.of(config).default_source_code.inline_string) == _lines(shipped.LOOKUP_SCRIPT)


def _is_gate(script: str) -> bool:
    return script.split() == shipped.GATE_SCRIPT.split()


def _digest(script: str) -> str:
    return sha256("\n".join(_lines(script)).encode(errors="surrogatepass")).hexdigest()


def _lines(script: str) -> list[str]:
    """The script's lines without indentation. The ends of lines count, because they end comments."""
    return [line.strip() for line in script.strip().split("\n")]
