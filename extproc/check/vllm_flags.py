"""What vLLM's own flags leave shared among tenants."""

import json
import re
from collections.abc import Iterator

from extproc.check import kv_connectors
from extproc.check.findings import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.check.vllm_command import Command

GUARD = "saltgate_vllm.Guard"


def connectors(command: Command) -> list[kv_connectors.Connector]:
    configs = command.objects("--kv-transfer-config")
    return [part for config in configs for part in kv_connectors.parse(json.dumps(config))]


def check(command: Command) -> list[Finding]:
    judges = (_unread, _prefix_cache, _scheduling, _grammars, _lesser_caches, _sound_of_videos)
    return [finding for judge in judges for finding in judge(command)]


def _place(word: str) -> str:
    return f"--vllm-command[{word}]"


UNKNOWN_ARGUMENT = rule(
    "unknown-argument",
    UNPROVEN,
    "It may add a connector that ignores the salt, or change how vLLM uses the salt.",
    "Write its flags out in --vllm-command. Or read it, and --accept it.",
)


def _unread(command: Command) -> Iterator[Finding]:
    for blank in command.blanks:
        yield UNKNOWN_ARGUMENT.at(_place(blank), "check can't see what this stands for.")
    for flag in ("--config", "--middleware", "--scheduler-cls", "--worker-cls"):
        if set(command.values(flag)) - {GUARD}:
            yield UNKNOWN_ARGUMENT.at(_place(flag), "check can't see the file or the code that this names.")


KV_EVENTS = rule(
    "kv-events",
    WARNING,
    "vLLM publishes every tenant's prompts and salts on this address, unencrypted, to whoever connects.",
    "Turn the stream off, or close its ports to all but its consumer.",
)
WEAK_HASH = rule(
    "weak-hash",
    WARNING,
    "This hash isn't cryptographic, so blocks with different salts are not sure to get different keys.",
    "Remove the flag, or use sha256 or sha256_cbor.",
)
_ON_THIS_HOST = re.compile(r"(ipc|inproc)://.*|tcp://(127\.0\.0\.1|localhost|\[::1\]):\d+")


def _prefix_cache(command: Command) -> Iterator[Finding]:
    for events in command.objects("--kv-events-config"):
        addresses = filter(None, (events.get("endpoint", "tcp://*:5557"), events.get("replay_endpoint")))
        published = events.get("enable_kv_cache_events") and events.get("publisher") != "null"
        if published and not all(_ON_THIS_HOST.fullmatch(str(each)) for each in addresses):
            yield KV_EVENTS.at(_place("--kv-events-config"))
    if not all(each.startswith("sha256") for each in command.values("--prefix-caching-hash-algo")):
        yield WEAK_HASH.at(_place("--prefix-caching-hash-algo"))


PRIORITY_SCHEDULING = rule(
    "priority-scheduling",
    ERROR,
    "Under this policy vLLM can keep the hash of a block that it never computed, so a request can compute on "
    "another tenant's data.",
    "Remove the flag. To favour a tenant, install saltgate-vllm and give the tenant a weight.",
)


def _scheduling(command: Command) -> Iterator[Finding]:
    if "priority" in command.values("--scheduling-policy"):
        yield PRIORITY_SCHEDULING.at(_place("--scheduling-policy"))


GRAMMAR_CACHE = rule(
    "grammar-cache",
    ERROR,
    "Tenants share compiled grammars, so a fast reply shows that someone has sent that JSON schema or tool.",
    f"Install saltgate-vllm, and add --middleware {GUARD}. Or add --structured-outputs-config.backend guidance, "
    "and set VLLM_ENFORCE_STRICT_TOOL_CALLING=0.",
)


def _grammars(command: Command) -> Iterator[Finding]:
    """The guard stops vLLM's start unless the plugin is in force. The text may start several servers."""
    backends = [config.get("backend", "auto") for config in command.objects("--structured-outputs-config")]
    servers = max(command.words.count("serve"), 1)
    speaks_grpc = _speaks_grpc(command)
    is_guarded = command.values("--middleware").count(GUARD) >= servers and not speaks_grpc
    is_scoped = is_guarded and all(name in ("auto", "xgrammar", "guidance", "outlines") for name in backends)
    has_no_cache = backends.count("guidance") == len(backends) >= servers
    if not is_scoped and not has_no_cache:
        detail = "vLLM's gRPC server ignores --middleware, so serve HTTP alone." if speaks_grpc else ""
        yield GRAMMAR_CACHE.at(_place("--structured-outputs-config"), detail)


def _speaks_grpc(command: Command) -> bool:
    has_flag = command.values("--grpc") or command.values("--grpc-port")
    return bool(has_flag) or "vllm.entrypoints.grpc_server" in command.words


MEDIA_CACHE = rule(
    "media-cache",
    WARNING,
    "Tenants share downloaded files, so a fast reply shows that someone has named that URL.",
    "Leave VLLM_MEDIA_CACHE unset.",
)
MEDIA_URLS = rule(
    "media-urls",
    WARNING,
    "vLLM fetches any media URL that a client names, from inside your network.",
    "List the hosts in --allowed-media-domains. To allow none, list none.invalid.",
)
SUFFIX_CORPUS = rule(
    "suffix-corpus",
    WARNING,
    "Suffix decoding guesses tokens from all tenants' replies, so its speed tells of their text.",
    'Add "suffix_decoding_max_cached_requests": 0 to --speculative-config.',
)


def _lesser_caches(command: Command) -> Iterator[Finding]:
    if any(command.variable("VLLM_MEDIA_CACHE")):
        yield MEDIA_CACHE.at(_place("VLLM_MEDIA_CACHE"))
    if not any(command.values("--allowed-media-domains")):
        yield MEDIA_URLS.at(_place("--allowed-media-domains"))
    for each in command.objects("--speculative-config") or [{}]:
        methods = (each.get("method"), each.get("model"), *command.values("--spec-method"))
        if "suffix" in methods and each.get("suffix_decoding_max_cached_requests") != 0:
            yield SUFFIX_CORPUS.at(_place("--speculative-config"))


AUDIO_IN_VIDEO = rule(
    "audio-in-video",
    ERROR,
    "From vLLM 0.35, a video and its sound share the uuid that saltgate gives them, so the model gets the video's "
    "tensors for its sound.",
    """Add --media-io-kwargs '{"video": {"num_frames": 32}}', or any option for video. vLLM then parts them.""",
)


def _sound_of_videos(command: Command) -> Iterator[Finding]:
    switches = ("use_audio_in_video", "load_audio_from_video")
    takes_sound = any(kwargs.get(name) for kwargs in command.objects("--mm-processor-kwargs") for name in switches)
    options = command.objects("--media-io-kwargs")
    if takes_sound and not (options and all(kwargs.get("video") or kwargs.get("audio") for kwargs in options)):
        yield AUDIO_IN_VIDEO.at(_place("--mm-processor-kwargs"))
