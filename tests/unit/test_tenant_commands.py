"""`saltgate tenants`."""

import json
import re

import pytest
from click.testing import CliRunner

from extproc.commands.cli import main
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


@pytest.mark.parametrize("first", [("--inherit", "models"), ("--models", "x")], ids=["inherit", "list"])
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

    assert after("set", "acme", *first).models == (None if "--inherit" in first else ("x",))
    flags = ("--scope", "session", "--models", "org/7b, 007", "--audit", "--disable")
    assert after("set", "acme", *flags) == Policy(Scope.session, epoch, True, ("org/7b", "007"), True)
    assert after("rotate", "acme") == Policy(Scope.session, epoch + 1, True, ("org/7b", "007"), True)
    assert after("set", "acme", "--inherit", "models", "--no-audit", "--enable") == Policy(Scope.session, epoch + 1)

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
        (["set", "a", "--models", "all"], "use --inherit models"),
        (["set", "a", "--scope", "user", "--inherit", "scope"], "not both"),
        (["remove", "c"], "has no tenant 'c'"),
    ],
    ids=["unknown", "mistyped", "empty model", "bad scope", "key", "all", "both", "remove unknown"],
)
def test_a_refused_change_leaves_the_file(run, path, arguments, cause):
    path.write_text(text := "version: 1\ntenants:\n  a: &strict {scope: user}\n  b: *strict\n")
    result = run(*arguments)
    assert (result.exit_code != 0, cause in result.stderr, path.read_text()) == (True, True, text)


def test_list(run, path):
    path.write_text(LAYOUTS["block"] + "  third: {models: [a, b], epoch: 2, audit: true, weight: 4, rate: 0.5}\n")
    base, rest = "vLLM's base models (inherited)", "1 (inherited)\tunlimited (inherited)"
    assert run("list").stdout.splitlines() == [
        f"acme\tuser\t0\t{base}\tactive\t2\t-\t{rest}",
        f"other\tthe route's (inherited)\t0\t{base}\tdisabled\t0\t-\t{rest}",
        "third\tthe route's (inherited)\t2\ta,b\tactive\t0\taudit\t4\t0.5",
    ]
    third = {"tenant": "third", "scope": None, "epoch": 2, "models": ["a", "b"], "state": "active", "keys": 0}
    third |= {"audit": True, "weight": 4, "rate": 0.5}
    in_force = {"scope": "none", "models": ["a", "b"], "weight": 4, "rate": 0.5}
    assert json.loads(run("list", "--json").stdout)[2] == third | {"in_force": in_force}


def listed(run, column):
    return run("list").stdout.rstrip("\n").split("\t")[{"scope": 1, "weight": 7, "rate": 8}[column]]


def test_a_scope_never_widens_in_silence_and_inheritance_can_be_restored(run):
    run("defaults", "--scope", "user")
    run("set", "acme")
    assert listed(run, "scope") == "user (inherited)"

    said = run("set", "acme", "--scope", "none").stderr
    assert re.search("widens the scope of tenant 'acme' from user to the route's.*--inherit scope", said)
    assert listed(run, "scope") == "the route's"
    assert json.loads(run("list", "--json").stdout)[0]["scope"] == "none"

    assert run("set", "acme", "--inherit", "scope").stderr == ""
    assert listed(run, "scope") == "user (inherited)"
    assert run("set", "acme", "--scope", "request").stderr == ""
    assert "from request to user" in run("set", "acme", "--inherit", "scope").stderr
    assert "from user to tenant" in run("defaults", "--scope", "tenant").stderr


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weight_and_rate_are_written_into_any_layout(run, path, layout):
    path.write_text(LAYOUTS[layout])
    for weight, rate in (("4", "0.001"), ("0.25", "unlimited"), ("1000000", "2.5")):
        assert run("set", "acme", "--weight", weight, "--rate", rate).exit_code == 0
        policy = tenants.load(path).policies["acme"]
        assert (policy.weight, policy.rate) == (float(weight), float(rate.replace("unlimited", "inf")))


def test_weight_and_rate_are_inherited_unless_set(run):
    run("defaults", "--weight", "2", "--rate", "50")
    run("set", "acme", "--weight", "4.0", "--rate", "unlimited")
    assert (listed(run, "weight"), listed(run, "rate")) == ("4", "unlimited")
    run("set", "acme", "--inherit", "weight", "--inherit", "rate")
    assert (listed(run, "weight"), listed(run, "rate")) == ("2 (inherited)", "50 (inherited)")


@pytest.mark.parametrize("field", ["weight", "rate"])
@pytest.mark.parametrize(
    "text", ["0", "0.0", "-1", "nan", ".nan", "inf", ".inf", "true", "no", "fast", "5/s", "010", "9" * 400, "[1]", ""]
)
def test_a_weight_or_rate_that_makes_no_sense_is_refused_with_the_range(run, path, field, text):
    for command in (("set", "acme"), ("defaults",)):
        result = run(*command, f"--{field}={text}")
        assert (result.exit_code, "from 0.001 to 1000000" in result.stderr, path.exists()) == (2, True, False)
    for block in (f"tenants:\n  acme:\n    {field}: {text}\n", f"tenants:\ndefaults:\n  {field}: {text}\n"):
        path.write_text(f"version: 1\n{block}")
        assert re.search(f"line 4: {field} must be a number.* from 0.001 to 1000000", run("list").stderr)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_removed_name_comes_back_with_a_new_epoch_and_nothing_else(run, path, layout):
    path.write_text(LAYOUTS[layout])
    run(
        "set",
        "acme",
        "--models",
        "lora",
        "--scope",
        "user",
        "--audit",
        "--weight",
        "9",
        "--rate",
        "9",
        "--disable",
        "--add",
    )
    keys.add(path, "old-key", Key("acme"))
    before = tenants.load(path)
    others = {digest: key for digest, key in before.keys.items() if key.tenant != "acme"}

    for removals in (1, 2):
        result = run("remove", "acme")
        assert result.exit_code == 0, result.stderr
        file = tenants.load(path)
        assert (file.keys, file.policies | {"acme": None}) == (others, before.policies | {"acme": None})
        assert "acme" not in run("list").stdout
        assert [run(*words).exit_code for words in (("remove", "acme"), ("rotate", "acme"))] == [1, 1]

        keys.add(path, "new-key", Key("acme"))
        epoch = before.policies["acme"].epoch + removals
        assert tenants.load(path).policies["acme"] == Policy(epoch=epoch, former_models=("lora",))


@pytest.mark.parametrize("entry", ["{removed: true}", "{removed: true, epoch: 1, models: [lora]}"])
def test_a_removal_by_hand_that_would_hand_something_on_is_refused(run, path, entry):
    path.write_text(f"version: 1\ntenants:\n  acme: {entry}\n")
    assert re.search("line 3: .*saltgate tenants remove", run("list").stderr)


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
    assert (
        run("defaults").stdout
        == "models: vLLM's base models\nscope: user\nunlisted: admit\nweight: 1\nrate: unlimited\n"
    )


@pytest.mark.parametrize(
    ("block", "cause"),
    [("{unlisted: Refuse}", "admit or refuse"), ("{models: ALL}", "must be a list"), ("{epoch: 1}", "unknown field")],
)
def test_a_doubtful_default_is_refused_with_its_line(run, path, block, cause):
    path.write_text(f"version: 1\ndefaults: {block}\ntenants:\n")
    assert re.search(f"line 2: .*{cause}", run("list").stderr)
