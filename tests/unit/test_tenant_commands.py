"""`saltgate tenants`."""

import json
import re

import pytest
from click.testing import CliRunner

from extproc.cli import main
from extproc.isolation.identity import Defaults, Key, Policy, key_hash
from extproc.isolation.scope import Scope
from extproc.tenants import file as tenants
from extproc.tenants import keys
from tests.unit.test_keys import LAYOUTS as KEY_LAYOUTS
from tests.unit.test_keys import LINE_END

LAYOUTS = KEY_LAYOUTS | {
    "block models": """version: 1
tenants:
  acme:
    models:  # 1
    - "a # b"  # 2
    # 3
    - c
    epoch: 9  # 4
    disabled: no  # 5
""",
    "indented models, last": "version: 1\ntenants:\n  acme:\n    models:\n      - a  # 1\n      - b",
    "shared anchor": "version: 1\ntenants:\n  acme: &same\n    models: &few [a]  # 1\n"
    "  z: *same\n  y: {models: *few}\n",
    "only models": "version: 1\ntenants:\n  acme:\n    models: [a]  # 1\n  z:\n",
    "flow models": "version: 1\ntenants: {acme: {models: [a], audit: false}, z: {epoch: 1, models: []}}  # 1\n",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.fixture
def run(path):
    return lambda *arguments, **how: CliRunner().invoke(main, ["tenants", *arguments, "--tenants", str(path)], **how)


@pytest.mark.parametrize("first", ["all", "x"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_set_and_rotate_change_one_tenant_and_keep_all_else(run, path, layout, newline, first):
    path.write_text(LAYOUTS[layout], newline=newline)
    line_ends = set(re.findall(LINE_END, path.read_bytes().decode())) or {"\n"}
    before = tenants.load(path)
    epoch = before.policies.get("acme", Policy()).epoch

    def after(*arguments):
        result = run(*arguments)
        assert result.exit_code == 0, result.stderr
        return tenants.load(path).policies["acme"]

    assert after("set", "acme", "--models", first).models == (None if first == "all" else ("x",))
    flags = ("--scope", "session", "--models", "org/7b, 007", "--audit", "--disable")
    assert after("set", "acme", *flags) == Policy(Scope.session, epoch, True, ("org/7b", "007"), True)
    assert after("rotate", "acme") == Policy(Scope.session, epoch + 1, True, ("org/7b", "007"), True)
    assert after("set", "acme", "--models", "all", "--no-audit", "--enable") == Policy(Scope.session, epoch + 1)

    file, text = tenants.load(path), path.read_bytes().decode()
    assert (file.keys, file.policies | {"acme": None}) == (before.keys, before.policies | {"acme": None})
    assert re.findall(r"# \d+", text) == re.findall(r"# \d+", LAYOUTS[layout])
    assert set(re.findall(LINE_END, text)) <= line_ends


def test_set_says_what_is_new_and_takes_no_scope_from_the_environment(run, path):
    result = run("set", "acme", env={"SALTGATE_SCOPE": "request"})
    assert result.stderr == f"Created the file {path}.\nAdded the new tenant 'acme'.\n"
    assert tenants.load(path).policies == {"acme": Policy()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rotate", "c"], "has no tenant 'c'"),
        (["set", "c", "--disable"], "has no tenant 'c'"),
        (["set", "a", "--models", "x,,y"], "must not be empty"),
        (["set", "a", "--scope", "users"], "must be one of"),
        (["set", keys.generate()], "is an API key"),
    ],
    ids=["unknown", "mistyped", "empty model", "bad scope", "key"],
)
def test_a_refused_change_leaves_the_file(run, path, arguments, cause):
    path.write_text(text := "version: 1\ntenants:\n  a: &strict {scope: user}\n  b: *strict\n")
    result = run(*arguments)
    assert (result.exit_code != 0, cause in result.stderr, path.read_text()) == (True, True, text)


def test_list(run, path):
    path.write_text(LAYOUTS["block"] + "  third: {models: [a, b], epoch: 2, audit: true}\n")
    assert run("list").stdout.splitlines() == [
        "acme\tuser\t0\tcommon\tactive\t2\t-",
        "other\t-\t0\tcommon\tdisabled\t0\t-",
        "third\t-\t2\ta,b\tactive\t0\taudit",
    ]
    third = {"tenant": "third", "scope": None, "epoch": 2, "models": ["a", "b"], "state": "active", "keys": 0}
    assert json.loads(run("list", "--json").stdout)[2] == third | {"audit": True}


def test_disabling_makes_no_file_and_adds_a_tenant_only_when_told(run, path):
    assert (run("set", "globx", "--disable").exit_code, path.exists()) == (1, False)
    assert run("set", "globx", "--disable", "--add").exit_code == 0
    assert tenants.load(path).policies == {"globx": Policy(disabled=True)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_defaults_change_their_block_and_outlast_other_edits(run, path, layout):
    path.write_text(LAYOUTS[layout])
    before = tenants.load(path)

    def after(*arguments):
        result = run("defaults", *arguments)
        assert result.exit_code == 0, result.stderr
        return tenants.load(path).defaults

    flags = ("--models", "a,b", "--scope", "user", "--unlisted", "refuse")
    assert after(*flags) == Defaults(("a", "b"), Scope.user, "refuse")
    assert (tenants.load(path).policies, tenants.load(path).keys) == (before.policies, before.keys)
    assert run("set", "new", "--audit").exit_code == 0
    keys.add(path, "a-key", Key("newer"))
    keys.revoke(path, key_hash(b"a-key"))
    assert after("--models", "all") == Defaults("all", Scope.user, "refuse")
    assert after("--base-models", "--unlisted", "admit") == Defaults(None, Scope.user)
    assert run("defaults").stdout == "models: vLLM's base models\nscope: user\nunlisted: admit\n"


@pytest.mark.parametrize(
    ("block", "cause"),
    [("{unlisted: Refuse}", "admit or refuse"), ("{models: ALL}", "must be a list"), ("{epoch: 1}", "unknown field")],
)
def test_a_doubtful_default_is_refused_with_its_line(run, path, block, cause):
    path.write_text(f"version: 1\ndefaults: {block}\ntenants:\n")
    assert re.search(f"line 2: .*{cause}", run("list").stderr)
