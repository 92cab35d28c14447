import socket
import subprocess
import sys

import pytest

from extproc.isolation.identity import Key
from extproc.local.state import State
from extproc.tenants import file as tenants
from extproc.tenants import keys
from tests.common import SECRET, saltgate


@pytest.mark.parametrize(
    "words",
    [
        ["serve", "--scope", "everyone"],
        ["serve", "--listen", "nowhere"],
        ["up", "--upstream", "localhost:8000"],
        ["up", "--cert", __file__],
        ["keys", "add", "acme", "--user", "a", "--user-header", "b"],
        ["keys", "add", " acme"],
    ],
    ids=lambda words: " ".join(words[:2]),
)
def test_a_usage_error_exits_2(words, tmp_path):
    assert saltgate(*words, cwd=tmp_path).returncode == 2
    assert list(tmp_path.iterdir()) == []


def test_serve_does_not_start_without_a_secret():
    result = saltgate("serve")
    assert (result.returncode, "CACHE_SALT_SECRET" in result.stderr) == (1, True)


def test_serve_does_not_start_on_a_broken_tenants_file(tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text("version: 1\ntenants:\n  007: {scope: user}\n")
    result = saltgate("serve", "--listen", f"unix:{tmp_path}/s", "--tenants", path, env={"CACHE_SALT_SECRET": SECRET})
    assert result.returncode == 1
    assert (
        result.stderr == f'Error: {path}, line 3: YAML does not read the tenant 007 as text. Put it in quotes: "007".\n'
    )


def test_serve_does_not_take_over_a_live_socket(tmp_path):
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX):
        result = saltgate("serve", "--listen", f"unix:{tmp_path}/s", env={"CACHE_SALT_SECRET": SECRET})
    assert (result.returncode, "already in use" in result.stderr) == (1, True)


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['httpx'] = None; from extproc.commands.cli import main; main(['up'])"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, "saltgate[up]" in result.stderr) == (1, True)


def test_init_closes_its_own_folder_but_not_a_shared_one_and_a_revoked_key_stays_revoked(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "own").mkdir(0o755)
    for state in (tmp_path, tmp_path / "own"):
        State(state).initialize(demo=True)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path, tmp_path / "own", tmp_path / "secret")] == [
        0o755,
        0o700,
        0o600,
    ]

    state = State(tmp_path)
    secret, (first, second) = state.secret.read_text(), tenants.load(state.tenants).keys
    keys.revoke(state.tenants, first)
    state.initialize(demo=True)
    assert (state.secret.read_text(), list(tenants.load(state.tenants).keys)) == (secret, [second])


def test_init_without_the_demo_makes_no_key_and_nothing_that_others_can_read(tmp_path):
    assert saltgate("init", "--no-demo", cwd=tmp_path, umask=0).returncode == 0
    state = State(tmp_path / ".saltgate")
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {
        ".saltgate": 0o700,
        "secret": 0o600,
        "tenants.yaml": 0o600,
    }
    assert not tenants.load(state.tenants).policies


def test_the_demo_tenants_are_audit_tenants_unless_they_exist_already(tmp_path):
    state = State(tmp_path)
    state.prepare()
    keys.add(state.tenants, "an-old-key", Key("tenant-a"))
    for tenant in ("tenant-a", "tenant-b"):
        state.demo_key(tenant)
    assert [policy.audit for policy in tenants.load(state.tenants).policies.values()] == [False, True]
