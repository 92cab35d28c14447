"""`saltgate check --vllm-command`."""

import json
import re

import pytest
import yaml

from extproc.check import kv_connectors as connector
from extproc.check import vllm_flags as engine
from extproc.check.vllm_command import Command
from tests.check import invoke
from tests.common import ROOT

SHIPPED = (ROOT / "envoy/envoy.yaml").read_text()
CLOSED = "vllm serve m --structured-outputs-config.backend guidance --allowed-media-domains none.invalid"
GUARDED = "vllm serve m --middleware saltgate_vllm.Guard --allowed-media-domains none.invalid"
LEAKY = '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
EVENTS = f"{CLOSED} --kv-events-config.enable_kv_cache_events true"
COMMANDS = [
    ("", CLOSED),
    (
        "",
        """vllm serve m --structured_outputs_config='{"backend": "guidance"}' --allowed-media-domains a.test b.test""",
    ),
    ("grammar-cache media-urls", "vllm serve m"),
    ("", GUARDED),
    ("", f"{GUARDED} --structured-outputs-config.backend xgrammar"),
    ("grammar-cache", f"{GUARDED} --structured-outputs-config.backend lm-format-enforcer"),
    *(("grammar-cache", f"{GUARDED} {flag}") for flag in ("--grpc", "--grp", "--grpc --port 1", "--grpc_port=1")),
    ("grammar-cache", GUARDED.replace("vllm serve", "python -m vllm.entrypoints.grpc_server --model")),
    ("", f"{CLOSED} --grpc"),
    *(
        ("priority-scheduling", f"{GUARDED} {flag}")
        for flag in ("--scheduling-policy priority", "--scheduling_policy=priority", "--scheduling-p 'priority'")
    ),
    ("priority-scheduling", json.dumps([*GUARDED.split(), "--scheduling-policy", "priority"])),
    ("", f"{GUARDED} --scheduling-policy fcfs"),
    ("grammar-cache", f"{GUARDED} & vllm serve other"),
    ("grammar-cache", f"{CLOSED} & vllm serve other"),
    ("unknown-argument", f"{GUARDED} --middleware a.b"),
    ("grammar-cache", f"""{CLOSED} --structured-outputs-config '{{"backend": "xgrammar"}}'"""),
    ("media-urls", "vllm serve m --allowed-media-domains --structured-outputs-config.backend guidance"),
    ("audio-in-video", f"""{CLOSED} --mm-processor-kwargs '{{"use_audio_in_video": true}}'"""),
    ("audio-in-video", f"{CLOSED} --mm-processor-kwargs.load_audio_from_video true --media-io-kwargs {{}}"),
    ("", f"{CLOSED} --mm-processor-kwargs.use_audio_in_video true --media-io-kwargs.video.num_frames 32"),
    ("", f"{CLOSED} --mm-processor-kwargs.use_audio_in_video false"),
    ("media-cache", f"VLLM_MEDIA_CACHE=/cache {CLOSED}"),
    ("", f"VLLM_MEDIA_CACHE= HF_TOKEN=$TOKEN {CLOSED}"),
    ("suffix-corpus", f"""{CLOSED} --speculative-config '{{"method": "suffix"}}'"""),
    ("suffix-corpus", f"{CLOSED} -sc.method suffix"),
    ("suffix-corpus", f"{CLOSED} --spec-method suffix"),
    ("", f"{CLOSED} --spec-method suffix -sc.suffix_decoding_max_cached_requests 0"),
    ("", f"{CLOSED} -sc.method ngram"),
    ("kv-events", EVENTS),
    ("", f"{EVENTS} --kv-events-config.endpoint ipc:///run/events"),
    (
        "kv-events",
        f"{EVENTS} --kv-events-config.endpoint ipc:///run/events --kv-events-config.replay_endpoint tcp://*:1",
    ),
    ("", f"{CLOSED} --kv-events-config.enable_kv_cache_events false"),
    ("weak-hash", f"{CLOSED} --prefix-caching-hash-algo xxhash"),
    ("", f"{CLOSED} --prefix-caching-hash-algo sha256_cbor --config-format hf"),
    *(
        ("unknown-argument", f"{CLOSED} {rest}")
        for rest in ("--config vllm.yaml", "--middleware a.b", "$MORE", "$(MORE)", "{{ .more }}", '"$@"')
    ),
    ("unknown-argument", f'{CLOSED} --kv-transfer-config "$KV"'),
]


@pytest.mark.parametrize(("expected", "text"), COMMANDS)
def test_a_command_gets_exactly_its_findings(expected, text):
    assert {finding.rule for finding in engine.check(Command.parse(text))} == set(expected.split())


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve m --kv-transfer-config '{LEAKY}'",
        f"# Don't change this.\r\nvllm serve m#1 \\\r\n  --kv_transfer_config='{LEAKY}'",
        f"python -m vllm.entrypoints.openai.api_server --kv-transfer '{LEAKY}'",
        "vllm serve m --kv-transfer-config.kv_connector ExampleConnector --kv-transfer-config.kv_role=kv_both",
        f"""vllm serve a --kv-transfer-config '{LEAKY}' & vllm serve b --kv-transfer-config.kv_connector Other""",
        """vllm serve m --kv-transfer-config '{"kv_connector": "ExampleConnector", "engine_id": "$(POD)"}'""",
        json.dumps(["--port", "8000", "--kv-transfer-config", LEAKY]),
        yaml.dump(["--port", 8000, f"--kv-transfer-config={LEAKY}"]),
        json.dumps(["sh", "-c", f"vllm serve m --kv-transfer-config '{LEAKY}'"]),
    ],
)
def test_the_connector_is_found_however_it_is_written(text):
    assert connector.Connector("ExampleConnector") in engine.connectors(Command.parse(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "takes the text"),
        ("start-vllm.sh", "not a file's name"),
        ("vllm serve 'm", "paired quotes"),
        ('["--port", ', "JSON or YAML list"),
        (f"- --kv-transfer-config\n- {LEAKY}", "as strings"),
        (f"vllm serve m --kv-transfer-config {LEAKY}", "a JSON object"),
        ("vllm serve m --kv-transfer-config.kv_role kv_both", "kv_connector"),
        ("vllm serve m -sc.method suffix -sc.method ngram", "two values"),
        ("vllm serve m -sc.method suffix -sc.method.a b", "both a value and members"),
    ],
)
def test_a_command_that_cannot_be_read_gets_no_verdict(text, cause):
    result = invoke(SHIPPED, "--vllm-command", text)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_shared_prefixes_and_grammars_fail_and_the_lesser_caches_do_not():
    leaky = invoke(SHIPPED, "--vllm-command", f"{CLOSED} --kv-transfer-config '{LEAKY}'")
    assert (leaky.exit_code, "error: connector-ignores-salt" in leaky.stdout) == (1, True)
    plain = invoke(SHIPPED, "--vllm-command", "vllm serve m")
    assert (plain.exit_code, "error: grammar-cache" in plain.stdout) == (1, True)
    fetching = invoke(SHIPPED, "--vllm-command", "vllm serve m --middleware saltgate_vllm.Guard")
    assert (fetching.exit_code, "warning: media-urls" in fetching.stdout) == (0, True)


def test_the_command_that_the_docs_recommend_has_no_finding():
    (text,) = re.findall(r"```sh\n([^`]*vllm serve[^`]*)```", (ROOT / "docs/vllm.md").read_text())
    assert json.loads(invoke(SHIPPED, "--json", "--vllm-command", text).stdout)["findings"] == []
