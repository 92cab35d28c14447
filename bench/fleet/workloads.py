"""What the clients send. The text is random, and the same in every run."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

Json = dict[str, Any]
TENANTS = [f"tenant-{number}" for number in range(8)]
CHAT = "/v1/chat/completions"
TRACE_LINES = 4000


@dataclass
class Conversation:
    """Each request waits for the reply to the one before."""

    tenant: str
    path: str
    requests: list[Json]


def text(name: object, size: int) -> str:
    return Random(str(name)).randbytes(size // 2).hex()


def _message(role: str, content: object) -> Json:
    return {"role": role, "content": content}


def _chat(*messages: Json, **fields: object) -> Json:
    return {"model": "m", "messages": messages, **fields}


@dataclass
class _Task:
    name: str
    tenant: str
    repository: str
    rules: str  # the repository's CLAUDE.md or AGENTS.md
    wish: str
    steps: list[tuple[str, str]]  # a tool's call and its output


def _tasks() -> Iterator[_Task]:
    """The first tenant has half of them. Each tenant works in three repositories."""
    random = Random(1)
    for number in range(128):
        tenant = TENANTS[0] if number % 2 else random.choice(TENANTS[1:])
        repository = f"/src/{tenant}/{random.randrange(3)}"
        rules = text(repository, Random(repository).choice([1000, 2000, 4000, 6000, 12000]))
        steps = [
            (text((number, step, "call"), 300), text((number, step), int(random.expovariate(1 / 3000))))
            for step in range(random.randint(4, 18))
        ]
        yield _Task(text((number, "id"), 32), tenant, repository, rules, text((number, "wish"), 300), steps)


def _tools(agent: str, count: int, schema: str) -> list[Json]:
    shape = {"type": "object", "properties": {"command": {"type": "string"}}}
    return [{"name": f"tool{n}", "description": text((agent, n), 1500), schema: shape} for n in range(count)]


def claude_code() -> list[Conversation]:
    def part(words: str) -> Json:
        return {"type": "text", "text": words}

    def reminder(words: str) -> Json:
        return part(f"<system-reminder>\n{words}\n</system-reminder>")

    mark = {"cache_control": {"type": "ephemeral"}}
    tools, conversations = _tools("claude", 14, "input_schema"), []
    for task in _tasks():
        system = [
            part(text("identity", 60)) | mark,
            part(f"{text('claude', 12000)}\n<env>{task.repository}</env>\n{text((task.repository, 'git'), 600)}")
            | mark,
        ]
        history = [_message("user", [reminder(text("skills", 1500)), reminder(task.rules), part(task.wish)])]
        requests = []
        for step, (call, output) in enumerate(task.steps):
            billing = part(f"x-anthropic-billing-header: cc_entrypoint=cli; cch={text((task.name, step), 6)};")
            *blocks, last = history[-1]["content"]
            messages = [*history[:-1], _message("user", [*blocks, last | mark])]
            fields = {"metadata": {"user_id": f"session_{task.name}"}, "max_tokens": 32000, "stream": True}
            requests.append({"model": "m", "messages": messages, "system": [billing, *system], "tools": tools} | fields)
            use = {"type": "tool_use", "id": f"toolu_{step}", "name": "tool0", "input": {"command": call}}
            result = {"type": "tool_result", "tool_use_id": f"toolu_{step}", "content": output}
            history += [_message("assistant", [use]), _message("user", [result])]
        conversations.append(Conversation(task.tenant, "/v1/messages", requests))
    return conversations


def codex() -> list[Conversation]:
    def item(role: str, words: str) -> Json:
        return {"type": "message", **_message(role, [{"type": "input_text", "text": words}])}

    tools = [{"type": "function", **tool} for tool in _tools("codex", 6, "parameters")]
    common = {"model": "m", "instructions": text("codex", 12000), "tools": tools, "tool_choice": "auto"}
    conversations = []
    for task in _tasks():
        history = [
            item("developer", f"<permissions instructions>{text('permissions', 1000)}</permissions instructions>"),
            item("user", f"# AGENTS.md instructions for {task.repository}\n<INSTRUCTIONS>{task.rules}</INSTRUCTIONS>"),
            item("user", f"<environment_context><cwd>{task.repository}</cwd><shell>bash</shell></environment_context>"),
            item("user", task.wish),
        ]
        requests = []
        for step, (call, output) in enumerate(task.steps):
            requests.append(
                common | {"input": [*history], "store": False, "stream": True, "prompt_cache_key": task.name}
            )
            history += [
                {"type": "function_call", "call_id": f"call_{step}", "name": "tool0", "arguments": json.dumps([call])},
                {"type": "function_call_output", "call_id": f"call_{step}", "output": output},
            ]
        conversations.append(Conversation(task.tenant, "/v1/responses", requests))
    return conversations


def documents(count: int = 160) -> list[Conversation]:
    """Each request is a document and one new question, both in the user's turn."""
    random, system, conversations = Random(2), _message("system", text("assistant", 400)), []
    for number in range(count):
        document = text((number, "document"), random.randint(12000, 48000))
        questions = [text((number, question), 200) for question in range(random.randint(3, 12))]
        requests = [_chat(system, _message("user", f"{document}\n\n{question}")) for question in questions]
        conversations.append(Conversation(random.choice(TENANTS), CHAT, requests))
    return conversations


def system_documents(keyed: bool) -> list[Conversation]:
    """The document is the system prompt, and gets few questions."""
    random, conversations = Random(3), []
    for number in range(240):
        system = _message("system", text((number, "document"), random.randint(12000, 48000)))
        key = {"prompt_cache_key": f"document-{number}"} if keyed else {}
        requests = [_chat(system, _message("user", text((number, n), 200)), **key) for n in range(random.randint(2, 5))]
        conversations.append(Conversation(random.choice(TENANTS), CHAT, requests))
    return conversations


def hot_prompt() -> list[Conversation]:
    """All requests are one tenant's, and differ only in their last words."""
    system, document = _message("system", text("assistant", 400)), text("hot", 16000)
    return [
        Conversation(TENANTS[0], CHAT, [_chat(system, _message("user", document + text(n, 200)))]) for n in range(1200)
    ]


def chats(count: int, turns: int) -> list[Conversation]:
    conversations = []
    for number in range(count):
        history = [_message("system", text("assistant", 400))]
        history += [_message(("user", "assistant")[n % 2], text((number, n), 200)) for n in range(2 * turns)]
        conversations.append(
            Conversation(TENANTS[number % 8], CHAT, [_chat(*history[: 2 * n + 2]) for n in range(turns)])
        )
    return conversations


def mooncake(path: Path) -> list[Conversation]:
    """A trace in the format of github.com/kvcache-ai/Mooncake, by Moonshot AI and Tsinghua University.

    It has ids of blocks and no text. Each id becomes a message, and the second id chooses the tenant.
    """
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        lines = [json.loads(line)["hash_ids"] for line in islice(filter(str.strip, file), TRACE_LINES)]
    if not lines or not all(lines):
        raise ValueError("it is empty, or a line has no blocks")
    texts = {block: text(block, 256) for block in set().union(*lines)}
    conversations = []
    for ids in lines:
        messages = [_message(("assistant", "user")[n % 2] if n else "system", texts[id_]) for n, id_ in enumerate(ids)]
        conversations.append(Conversation(Random(ids[:2][-1]).choice(TENANTS), CHAT, [_chat(*messages)]))
    return conversations
