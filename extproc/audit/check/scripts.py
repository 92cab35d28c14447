"""The Lua scripts that saltgate ships, known by their whole text. check reads no other script."""

import hashlib

from extproc.audit.check.view import View

_GATE = """
    function envoy_on_request(handle)
      local marker = handle:streamInfo():dynamicMetadata():get("saltgate")
      if marker == nil or marker.admitted ~= true then handle:respond({[":status"] = "403"}, "") end
    end
"""
# These have no envoy_on_request.
_ON_REPLIES = {
    "cd55de7d9cf29e052375c9e116444888a7c1c0189237bd0768346ca9abb673f8",  # saltgate.whole_refusal in envoy/envoy.yaml
    "308c6dac375a016871904693547e566e4fde38c3942bc9f15027397bde104eae",  # saltgate.usage in local/usage.yaml
}


def _scripts(config: View) -> list[str | None]:
    """Those of a filter or of a route's override. None stands for one that isn't written out here."""
    if config.kind.endswith("PerRoute"):
        sources, inline = [config.source_code], []
    else:
        sources, inline = [config.default_source_code, *config.source_codes.values()], [config.inline_code]
    return [*filter(None, inline), *(each.inline_string or None for each in sources if each)]


def _is_gate(script: str | None) -> bool:
    return script is not None and script.split() == _GATE.split()


def _digest(script: str) -> str:
    # Indentation doesn't count, but the ends of lines do: they end comments.
    return hashlib.sha256("\n".join(map(str.strip, script.strip().split("\n"))).encode()).hexdigest()


def is_gate(config: View) -> bool:
    return config.extension == "lua" and _is_gate(config.default_source_code.inline_string or config.inline_code)


def are_ours(config: View) -> bool:
    return all(each is not None and (_is_gate(each) or _digest(each) in _ON_REPLIES) for each in _scripts(config))
