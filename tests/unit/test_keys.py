import gc
import re
import subprocess
from hashlib import sha256
from itertools import cycle

import pytest
from yaml import Node

from extproc.common.problem import Problem
from extproc.isolation.identity import Key
from extproc.tenants import file as tenants
from extproc.tenants import keys
from tests.common import SALTGATE, saltgate

A, B = "a" * 64, "b" * 64
LINE_END = r"\r\n?|\n"
LAYOUTS = {
    "empty": "version: 1\ntenants:  # 1\n# 2\n",
    "empty flow": "tenants: {}  # 1\nversion: 1",
    "block": f"""# 1 é🙂
version: 1
tenants:
  # 2
  acme:  # 3
    keys:
    # 4
    - sha256: {A}  # 5
      # 6
      user: "a # b"
    # 7
    - {{sha256: "{B}"}}  # 8
    # 9
    scope: user  # 10
  # 11
  other: {{disabled: true}}  # 12
""",
    "key, then tenant": f"version: 1\ntenants:\n  acme:\n    keys:\n      - sha256: {A}\n  # 1\n  z: {{}}",
    "folded label": f"version: 1\ntenants:\n  acme:\n    keys:\n      - sha256: {A}\n"
    "        label: >\n          a # b\n\n  z:  # 1\n",
    "flow tenant": "version: 1\ntenants:\n  acme: {scope: user}  # 1\n",
    "null tenant": "version: 1\ntenants:\n  acme:  # 1\n  z:\n",
    "empty keys": "version: 1\ntenants:\n  acme:\n    keys: []  # 1\n    epoch: 2\n",
    "flow keys": f"version: 1\ntenants:\n  acme:\n    keys: [{{sha256: {A}}}, {{sha256: {B}}}]  # 1\n",
    "JSON": '{"version": 1, "tenants": {"acme": {"keys": []}}}',
}


def digest(key):
    return sha256(key.encode()).hexdigest()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_edits_keep_comments_policies_and_line_ends(path, layout, newline):
    path.write_text("\ufeff" + LAYOUTS[layout], newline=newline)
    line_ends = set(re.findall(LINE_END, path.read_bytes().decode())) or {"\n"}
    before = tenants.load(path)
    added = {"one": Key("acme", "007"), "two": Key("no", user_header="x-user"), "three": Key('Müller: "#{x}"')}

    for secret, key in added.items():
        keys.add(path, secret, key)
    assert tenants.load(path).keys == before.keys | {digest(secret): key for secret, key in added.items()}
    for each in tenants.load(path).keys:
        keys.revoke(path, each[:12])

    after = tenants.load(path)
    assert after.keys == {}
    assert before.policies.items() <= after.policies.items()
    text = path.read_bytes().decode()
    assert re.findall(r"# \w+", text) == re.findall(r"# \d+", LAYOUTS[layout])
    assert set(re.findall(LINE_END, text)) <= line_ends
    assert text.startswith("\ufeff")


@pytest.mark.parametrize("ends", [("\n", "\r\n"), ("\r\n", "\n", "\n", "\n"), ("\r", "\n")], ids=repr)
def test_a_file_with_mixed_line_ends_can_be_edited(path, ends):
    path.write_bytes("".join(map("".join, zip(LAYOUTS["block"].splitlines(), cycle(ends)))).encode())
    keys.add(path, "key", Key("acme"))
    keys.revoke(path, A)
    keys.revoke(path, B)
    assert tenants.load(path).keys == {digest("key"): Key("acme")}
    assert re.findall(r"# \w+", path.read_text()) == re.findall(r"# \d+", LAYOUTS["block"])


@pytest.mark.parametrize(
    "work",
    [tenants.load, lambda path: keys.add(path, "key", Key("new")), lambda path: keys.revoke(path, A)],
    ids=["load", "add", "revoke"],
)
def test_the_garbage_collector_never_searches_a_node_tree(path, work):
    path.write_text(LAYOUTS["block"] + "".join(f"  t{n}: {{keys: []}}\n" for n in range(1000)))
    young_nodes = []

    def note(phase, info):
        young_nodes.extend(each for each in gc.get_objects(0) if isinstance(each, Node))

    gc.collect()
    gc.callbacks.append(note)
    try:
        work(path)
    finally:
        gc.callbacks.remove(note)
    assert (len(young_nodes), gc.isenabled()) == (0, True)


@pytest.mark.parametrize("tenant", ["a", "b"])
def test_an_edit_reaches_no_other_tenant_through_an_anchor(path, tenant):
    path.write_text("version: 1\ntenants:\n  a: &strict {scope: user}  # 1\n  b: *strict  # 2\n  c: *strict\n")
    before = tenants.load(path)
    keys.add(path, "key", Key(tenant))
    assert (tenants.load(path).policies, tenants.load(path).keys) == (before.policies, {digest("key"): Key(tenant)})
    assert re.findall("# .", path.read_text()) == ["# 1", "# 2"]


def test_a_link_stays_a_link_and_the_mode_is_kept(path, tmp_path):
    target = tmp_path / "target"
    target.write_text(tenants.EMPTY)
    target.chmod(0o640)
    path.symlink_to(target)
    keys.add(path, "key", Key("acme"))
    assert (path.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert list(tenants.load(target).keys) == [digest("key")]


@pytest.mark.load
def test_writers_at_once_lose_nothing(path):
    command = [*SALTGATE, "keys", "add", "acme", "--tenants", path]
    path.write_text("version: 1\ntenants:\n" + "".join(f"  t{n}: {{}}\n" for n in range(3000)))  # so that they overlap
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(6)]
    made = {digest(writer.communicate()[0].strip()) for writer in writers}
    assert len(made) == 6
    assert set(tenants.load(path).keys) == made


def test_add_list_and_revoke_from_the_command_line(path):
    key = saltgate("keys", "add", "acme", "--user", "alice", "--tenants", path).stdout
    assert re.fullmatch(r"sg-[\w-]{43}\n", key)
    assert key.strip() not in path.read_text()
    added = saltgate("keys", "add", "globex", "--stdin", "--tenants", path, input="\ufeffold-key\r\n")
    assert (added.returncode, added.stdout) == (0, "")
    assert saltgate("keys", "add", "acme", "--stdin", "--tenants", path, input="old-key").returncode == 1

    assert saltgate("keys", "revoke", digest("old-key")[:12], "--tenants", path).returncode == 0
    assert saltgate("keys", "revoke", digest("old-key")[:12], "--tenants", path).returncode == 1
    listed = saltgate("keys", "list", "--tenants", path).stdout
    assert re.fullmatch(rf"{digest(key.strip())[:12]}\tacme\talice\tactive\t[\d-]{{10}}\t-\t-\n", listed)


@pytest.mark.parametrize("key", ["", "two words", "two\nlines", "x" * 1025])
def test_a_key_that_no_header_could_carry_is_refused(path, key):
    with pytest.raises(Problem, match="one line"):
        keys.add(path, key, Key("acme"))


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_a_key_that_could_not_be_printed_is_not_stored(path, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *SALTGATE, "keys", "add", "acme", "--tenants", path]
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert not path.exists()


def test_a_key_is_refused_as_a_tenants_name(path):
    result = saltgate("keys", "add", key := keys.generate(), "--tenants", path)
    assert (result.returncode, key[3:] in result.stderr, path.exists()) == (1, False, False)
