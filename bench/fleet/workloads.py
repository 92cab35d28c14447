"""What the clients send. The text is random, and the same in every run."""

import gzip
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from bench.rig import tenant_names

Json = dict[str, Any]
MANY_TENANTS = tenant_names(500)
TENANTS = MANY_TENANTS[:8]
CHAT = "/v1/chat/completions"
TRACE_LINES = 4000
SESSIONS, SESSION_REQUESTS, SESSION_BLOCK_BYTES = 160, 40, 512
THINK_SCALE, LONGEST_THINK_SECONDS = 0.01, 1


@dataclass
class Conversation:
    """Each request waits for the reply to the one before."""

    tenant: str
    path: str
    requests: list[Json]
    think_seconds: list[float] = field(default_factory=list)
    """Before each request, where the workload says."""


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


def system_documents() -> list[Conversation]:
    """The document is the system prompt, and gets few questions."""
    random, conversations = Random(3), []
    for number in range(400):
        system = _message("system", text((number, "document"), random.randint(12000, 48000)))
        requests = [_chat(system, _message("user", text((number, n), 200))) for n in range(random.randint(2, 5))]
        conversations.append(Conversation(random.choice(TENANTS), CHAT, requests))
    return conversations


def _dialogues(
    name: str, request: Callable[[int, int, list[Json]], Json], path: str = CHAT, count: int = 200
) -> list[Conversation]:
    """`request` gets the conversation's number, the turn's number and the turns so far."""
    random, conversations = Random(name), []
    for number in range(count):
        questions = random.randint(4, 12)
        turns = [_message(("user", "assistant")[n % 2], text((name, number, n), 600)) for n in range(2 * questions)]
        requests = [request(number, turn, turns[: 2 * turn + 1]) for turn in range(questions)]
        conversations.append(Conversation(TENANTS[number % 8], path, requests))
    return conversations


def changing_notes() -> list[Conversation]:
    """Each conversation has a system prompt of its own, which ends in notes or a clock."""

    def request(number: int, turn: int, turns: list[Json]) -> Json:
        return _chat(_message("system", text((number, "case"), 16000) + text((number, turn, "notes"), 400)), *turns)

    return _dialogues("notes", request)


def worked_example() -> list[Conversation]:
    """It is longer than the others, so that the warm-up is enough for four workers to learn that it is crowded."""
    opening = [_message(role, text(("example", role), 1500)) for role in ("system", "user", "assistant")]
    return _dialogues("example", lambda _number, _turn, turns: _chat(*opening, *turns), count=600)


def sliding_history() -> list[Conversation]:
    """Each conversation has a system prompt of its own, and keeps its last three questions."""

    def request(number: int, _turn: int, turns: list[Json]) -> Json:
        return _chat(_message("system", text((number, "persona"), 12000)), *turns[-5:])

    return _dialogues("sliding", request)


def growing_completions() -> list[Conversation]:
    def request(number: int, _turn: int, turns: list[Json]) -> Json:
        return {"model": "m", "prompt": text((number, "file"), 2500) + "".join(turn["content"] for turn in turns)}

    return _dialogues("growing", request, "/v1/completions")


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


def shared_system_prompt(tenants: list[str], count: int) -> list[Conversation]:
    """Plain chats. The tenants take turns, and all chats of one tenant have its system prompt of 6 KB."""

    def request(number: int, _turn: int, turns: list[Json]) -> Json:
        return _chat(_message("system", text((number % len(tenants), "rules"), 6000)), *turns)

    dialogues = _dialogues("shared", request, count=count)
    return [replace(dialogue, tenant=tenants[number % len(tenants)]) for number, dialogue in enumerate(dialogues)]


def tiny_requests(tenants: list[str], count: int) -> list[Conversation]:
    return [
        Conversation(tenants[number % len(tenants)], CHAT, [_chat(_message("user", text((number, "tiny"), 40)))])
        for number in range(count)
    ]


def mooncake(path: Path) -> list[Conversation]:
    """A trace in the format of github.com/kvcache-ai/Mooncake, by Moonshot AI and Tsinghua University.

    It has ids of blocks and no text. Each id becomes a message, and the second id chooses the tenant.
    """
    lines = [line["hash_ids"] for line in _lines(path, TRACE_LINES)]
    if not all(lines):
        raise ValueError("a line has no blocks")
    texts = {block: text(block, 256) for block in set().union(*lines)}
    conversations = []
    for ids in lines:
        messages = [_message(("assistant", "user")[n % 2] if n else "system", texts[id_]) for n, id_ in enumerate(ids)]
        conversations.append(Conversation(Random(ids[:2][-1]).choice(TENANTS), CHAT, [_chat(*messages)]))
    return conversations


def real_sessions(path: Path) -> list[Conversation]:
    """Claude Code sessions, as WEKA's researchers traced them for github.com/callanjfox/kv-cache-tester.

    A line has `requests`, each with the ids of its `blocks` and its seconds to `think`. The first `common` blocks
    are the system prompt, which a tenant's sessions share. Each later block becomes a message. No session id is sent.
    """
    conversations = []
    for number, session in enumerate(_lines(path, SESSIONS)):
        tenant, common, steps = TENANTS[number % 8], session["common"], session["requests"][:SESSION_REQUESTS]
        system = _message("system", text("tools", 20 * SESSION_BLOCK_BYTES)[: common * SESSION_BLOCK_BYTES])
        texts = {block: text((number, block), SESSION_BLOCK_BYTES) for step in steps for block in step["blocks"]}
        requests = []
        for step in steps:
            turns = [
                _message(("user", "assistant")[n % 2], texts[id_]) for n, id_ in enumerate(step["blocks"][common:])
            ]
            requests.append(_chat(system, *turns))
        thinks = [min(step["think"] * THINK_SCALE, LONGEST_THINK_SECONDS) for step in steps]
        conversations.append(Conversation(tenant, CHAT, requests, thinks))
    return conversations


def _lines(path: Path, most: int) -> list[Json]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        lines = [json.loads(line) for line in islice(filter(str.strip, file), most)]
    if not lines:
        raise ValueError("it is empty")
    return lines
