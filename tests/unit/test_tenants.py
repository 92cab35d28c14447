import gc

import pytest

from extproc.common.problem import Problem
from extproc.isolation.identity import Key, Policy
from extproc.isolation.scope import Scope
from extproc.tenants import file as tenants
from tests.common import ROOT
from tests.people import HASHES, TENANTS

HASH = HASHES["acme"]


def load(tmp_path, content):
    path = tmp_path / "tenants.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tenants.load(path)


def test_a_file_of_format_1_is_read_whole():
    loaded = tenants.load(ROOT / "tests/cases/state-v1/tenants.yaml")
    assert loaded.policies == {
        "acme": Policy(),
        "globex": Policy(),
        "clinic": Policy(Scope.user, epoch=1),
        "former": Policy(disabled=True),
    }
    assert set(loaded.keys) == set(HASHES.values())
    assert loaded.keys[HASHES["alice"]] == Key("acme", "alice")
    assert loaded.keys[HASHES["app"]] == Key("acme", user_header="x-openwebui-user-id")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TENANTS,
        TENANTS.replace("\n", "\r\n"),
        TENANTS.strip(),
        f"---\n{TENANTS}\n\n",
        TENANTS.replace(HASH, HASH.upper()),
    ],
    ids=["byte order mark", "CRLF", "no last newline", "document marker", "upper-case hash"],
)
def test_a_file_works_as_people_save_it(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, TENANTS)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("a: {scop: user}", "unknown field 'scop'"),
        ("a: {Scope: user}", "unknown field 'Scope'"),
        ("a: {scope: }", "scope must be one of"),
        ("a: {scope: User}", "lower case"),
        ("a: {scope: user, scope: none}", "duplicate 'scope'"),
        ("a: {scope: user}\n  a: {}", "duplicate 'a'"),
        ("a: &a {scope: user}\n  b: {<<: *a}", "the field <<"),
        ("a:\n  scope: user", "indentation"),
        ("007: {}", '"007"'),
        ("no: {}", '"no"'),
        ('"a ": {}', "space"),
        ("a\u200b: {}", "invisible"),
        ("a: {epoch: -1}", "whole number"),
        ("a: {epoch: 010}", "leading zeros"),
        ("a: {epoch: true}", "whole number"),
        ("a: {models: }", "must be a list"),
        ("a: {models: all}", "must be a list"),
        ("a: {models: [1.5]}", '"1.5"'),
        (f"a: {{models: [{'é' * 129}]}}", "256 bytes"),
        ("a: {audit: maybe}", "true or false"),
        ("a: {disabled: }", "true or false"),
        ("a: {keys: {sha256: x}}", "must be a list"),
        ("a: {keys: [{user: u}]}", "needs sha256"),
        ("a: {keys: [{sha256: sg-a-pasted-key-of-some-length}]}", "never the key itself"),
        ("a: {keys: [{sg-a-pasted-key-of-some-length}]}", "unknown field (a long name) in a key"),
        ("sg-a-pasted-key-of-some-length: yes", "must be a mapping"),
        ("sg-a-pasted-key-of-some-length: {scop: user}", "unknown field 'scop'"),
        ("sg-a-pasted-key-of-some-length:\n  sg-a-pasted-key-of-some-length:", "duplicate"),
        ('"sg-a-pasted-key-of-some-length ": {}', "space"),
        ("!!int sg-a-pasted-key-of-some-length: {}", "quotes"),
        (f"a: {{keys: [{{sha256: {HASH}, user: 42}}]}}", '"42"'),
        (f"a: {{keys: [{{sha256: {HASH}, user: }}]}}", "non-empty"),
        (f"a: {{keys: [{{sha256: {HASH}, user: u, user_header: h}}]}}", "not both"),
        (f"a: {{keys: [{{sha256: {HASH}}}]}}\n  b: {{keys: [{{sha256: {HASH.upper()}}}]}}", "duplicate key"),
        ("a:\u00a0{}\n  b: {}", "line 3: not valid YAML: the line has a no-break space"),
        ("a: {}  # a\u00a0comment\n\tb: {}", "no tabs"),
        ("a: {}\n```", "line 4: not valid YAML: the line is a Markdown code fence"),
        ("a: {!!int scope: user}", "as text"),
        ("a: {!!str [scope]: user}", "non-empty text"),
        ("a:\n\tscope: user", "no tabs"),
        ("a: {}\n---\nversion: 1", "not valid YAML"),
    ],
)
def test_a_mistake_is_an_error_with_its_line_and_cause(tmp_path, entry, cause):
    with pytest.raises(Problem, match=r"tenants.yaml, line [34]: ") as caught:
        load(tmp_path, f"version: 1\ntenants:\n  {entry}\n")
    assert cause in str(caught.value)
    assert "pasted" not in str(caught.value)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("tenants: {}", "version: 1"),
        ("version: 2\ntenants: {}", "version: 1"),
        ("version: 1", "'tenants:' is missing"),
        (TENANTS.encode("utf-16"), "UTF-8"),
        (TENANTS.encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_file_that_is_not_ours_is_an_error(tmp_path, content, cause):
    with pytest.raises(Problem, match=cause):
        load(tmp_path, content)


def test_a_tag_hides_no_scope(tmp_path):
    assert load(tmp_path, "version: 1\ntenants:\n  a: !!null {scope: user}").policies["a"].scope is Scope.user
