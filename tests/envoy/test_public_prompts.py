"""The stand-in engine's imitation of the plugin's public prompts."""

import pytest
import yaml

from extproc.common.public_prompts import Entry
from tests.common import saltgate
from tests.vllm.test_isolation import COUNTS

TOOL = {"type": "function", "function": {"name": "book", "parameters": {"type": "object"}}}
CHAT = {"messages": [{"role": "system", "content": "Be brief and kind. " * 60}], "tools": [TOOL]}
COMPLETION = {"prompt": "Be brief and kind. " * 60}
FOR_ONE = {"prompt": "A rule of the house. " * 60, "tenants": ["acme"]}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("public") / "public.yaml").write_text(
        yaml.dump({"prompts": [CHAT, COMPLETION, FOR_ONE]}, sort_keys=False)
    )
    return path


def test_tenants_share_the_public_prompt_and_nothing_after_it(own_envoy, file):
    site = own_envoy.open(upstream=own_envoy.start_stand_in("--public-prompts", file).url)
    for path, cached_in in COUNTS.items():
        body = Entry(**(COMPLETION if path == "/v1/completions" else CHAT)).followed_by(
            "A private matter. " * 100, path
        )
        _, again, other = (cached_in(site.post(path, body, who).json()["usage"]) for who in ("acme", "acme", "globex"))
        assert 288 <= other < 400 < 680 < again


def test_another_tenant_gets_no_hit_on_a_prompt_that_is_listed_for_one(own_envoy, file):
    site, path = own_envoy.open(upstream=own_envoy.start_stand_in("--public-prompts", file).url), "/v1/completions"
    body = Entry(**FOR_ONE).followed_by("A private matter.", path)
    _, again, other = (COUNTS[path](site.post(path, body, who).json()["usage"]) for who in ("acme", "acme", "globex"))
    assert other == 0 < again


@pytest.mark.parametrize("text", ["", "prompts: [{}]", "prompts: [{prompt: a, messages: [{}]}]", "prompts: ["])
def test_a_bad_file_is_one_line(tmp_path, text):
    (tmp_path / "public.yaml").write_text(text)
    result = saltgate("stand-in", "--public-prompts", tmp_path / "public.yaml")
    assert (result.returncode, len(result.stderr.splitlines()), "not a file of public" in result.stderr) == (1, 1, True)
