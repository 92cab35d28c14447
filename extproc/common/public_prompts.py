"""The vLLM plugin's file of public prompts, as `verify` and the stand-in engine read it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from extproc.common.problem import Problem
from extproc.yamltext import json_yaml

Json = dict[str, Any]
MAX_FILE_BYTES = 16 * 2**20
COMPLETIONS = "/v1/completions"
_Name = Annotated[str, msgspec.Meta(min_length=1)]


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[Json] = []
    tools: list[Json] = []
    prompt: str | None = None
    tenants: Annotated[list[_Name], msgspec.Meta(min_length=1)] = []
    """If there are any, the prompt is shared within each of them, and with nobody else."""

    def __post_init__(self) -> None:
        if (self.prompt is None) != bool(self.messages) or (self.tools and not self.messages):
            raise ValueError("An entry must have a prompt, or a list of messages and perhaps one of tools")
        if any("tenants" in item for item in (*self.messages, *self.tools)):
            raise ValueError("An entry must have its tenants beside its messages, not inside one")
        if not all(isinstance(tool.get("function"), dict) for tool in self.tools):
            raise ValueError("A tool must have the shape that it has in a chat, with a function")

    def suits(self, path: str) -> bool:
        """Whether all tenants share this prompt on the API at `path`."""
        return not self.tenants and (path == COMPLETIONS) == (self.prompt is not None)

    def followed_by(self, question: str, path: str) -> Json:
        """The prompt's fields of a request that begins with this entry, in the shape of the API at `path`."""
        if self.prompt is not None:
            return {"prompt": f"{self.prompt}\n{question}"}
        messages = [*self.messages, {"role": "user", "content": question}]
        functions = [tool["function"] for tool in self.tools]
        body: Json = {"messages": messages, "tools": self.tools}
        if path == "/v1/responses":
            body = {"input": messages, "tools": [{"type": "function", **function} for function in functions]}
        elif path == "/v1/messages":
            body["tools"] = [_for_anthropic(function) for function in functions]
            if messages[0].get("role") == "system":
                body |= {"system": messages[0].get("content"), "messages": messages[1:]}
        return {name: value for name, value in body.items() if value}


def _for_anthropic(function: Json) -> Json:
    return {"input_schema" if name == "parameters" else name: value for name, value in function.items()}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    prompts: list[Entry]


def load(path: Path) -> list[Entry]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Problem(f"{path} is over {MAX_FILE_BYTES >> 20} MiB.")
    try:
        return msgspec.convert(json_yaml.load(path.read_bytes()), _File).prompts
    except (yaml.YAMLError, msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Problem(f"{path} is not a file of public prompts. {' '.join(str(error).split())}") from None
