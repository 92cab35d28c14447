"""Changes to the tenants file and the secret while requests flow."""

import os
from hashlib import sha256

import httpx
import pytest

from extproc import __version__
from extproc.common.address import Address
from extproc.common.files import write_atomically
from extproc.isolation.identity import Key
from extproc.local.child import free_port
from extproc.tenants import keys
from tests.common import SALTGATE, SECRET, eventually, salt_of, saltgate
from tests.envoy.test_metrics import scrape, start
from tests.people import HASHES, TENANTS

NEW = {"authorization": "Bearer new-key"}


def test_a_new_key_and_a_revocation_take_effect_without_a_restart(own):
    own.open()
    keys.add(own.state.tenants, "new-key", Key("newcomer"))
    eventually(lambda: own.post(who=None, headers=NEW).is_success)
    assert own.engine.one().salt == salt_of("v1|prod|tenant|newcomer")
    keys.revoke(own.state.tenants, HASHES["acme"][:12])
    eventually(lambda: own.post().status_code == 401)


def test_a_folder_swapped_by_symlink_as_kubernetes_does_it(own):
    folder = own.state.folder
    for version, epoch in (("..1", 1), ("..2", 2)):
        (folder / version).mkdir()
        (folder / version / "tenants.yaml").write_text(TENANTS.replace("epoch: 1", f"epoch: {epoch}"))
    (folder / "..data").symlink_to("..1")
    own.state.tenants.unlink()
    own.state.tenants.symlink_to("..data/tenants.yaml")
    own.open()
    assert own.passed(who="nurse").salt == salt_of("v1|prod|user@1|clinic/nurse")

    (folder / "..data_tmp").symlink_to("..2")
    (folder / "..data_tmp").rename(folder / "..data")
    eventually(lambda: own.passed(who="nurse").salt == salt_of("v1|prod|user@2|clinic/nurse"))


def test_a_broken_or_missing_file_keeps_the_last_good_one(own):
    own.open()
    own.state.tenants.write_text(TENANTS.replace("scope: user", "scop: user"))
    eventually(lambda: "unknown field 'scop'" in own.log("sidecar"))
    assert own.passed(who="nurse").salt == salt_of("v1|prod|user@1|clinic/nurse")
    own.state.tenants.unlink()
    eventually(lambda: "No such file" in own.log("sidecar"))
    assert own.refused(who="former").status_code == 403
    own.state.tenants.write_text(TENANTS.replace("disabled: true", "disabled: false"))
    eventually(lambda: own.post(who="former").is_success)


@pytest.mark.load
def test_a_reload_of_100_000_keys_fails_no_request(own):
    own.open()
    hashes = [f"{number:064x}" for number in range(99_999)] + [sha256(b"new-key").hexdigest()]
    many = "  many:\n    keys:\n" + "".join(f'      - {{sha256: "{each}"}}\n' for each in hashes)
    write_atomically(own.state.tenants, (TENANTS + many).encode())

    def new_key_works():
        assert own.passed().salt == salt_of("v1|prod|tenant|acme")
        return own.post(who=None, headers=NEW).is_success

    eventually(new_key_works, seconds=90)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2>{fifo}"], ids=["closed", "full", "unread"])
def test_a_log_that_cant_be_written_changes_no_answer_and_stops_no_revocation(own, tmp_path, redirection):
    os.mkfifo(fifo := tmp_path / "fifo")
    own.callback(os.close, os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
    wrapper = f"import os, sys; os.execvp('sh', ['sh', '-c', '\"$@\" {redirection}', 'sh', *sys.argv[1:]])"
    admin = f"127.0.0.1:{free_port()}"
    own.start_sidecar("--admin", admin, program=["-c", wrapper.format(fifo=fifo).replace('"$@', 'exec "$@'), *SALTGATE])
    own.open()
    metrics = own.enter_context(httpx.Client(base_url=f"http://{admin}", trust_env=False))

    def a_line_was_dropped():
        assert {own.refused(who=None).status_code for _ in range(50)} == {401}
        return scrape(metrics, "log_lines_dropped_total")[()]

    eventually(a_line_was_dropped, seconds=90)
    for who in ("acme", "globex"):
        keys.revoke(own.state.tenants, HASHES[who])
        eventually(lambda who=who: own.post(who=who).status_code == 401)


def test_a_rotated_secret_takes_effect_also_in_helpers_and_a_broken_one_does_not(own):
    metrics = start(own)
    own.open()
    costly = b'{"prompt": "%s", "a": NaN}' % (b"x" * 5000)
    assert own.passed(body=costly).salt == salt_of("v1|prod|tenant|acme")
    run = saltgate("secret", "rotate", "--secret-file", own.state.secret)
    new = own.state.secret.read_text().strip()
    assert (run.returncode, len(new), new in run.stdout + run.stderr + SECRET) == (0, 64, False)
    eventually(lambda: own.passed().salt == salt_of("v1|prod|tenant|acme", new))
    assert own.passed(body=costly).salt == salt_of("v1|prod|tenant|acme", new)
    ((fingerprint,),) = scrape(metrics, "secret_info")
    assert (fingerprint in run.stderr, scrape(metrics, "build_info")) == (True, {(__version__,): 1})

    own.state.secret.write_text("not hex")
    eventually(lambda: "secret_reload_failed" in own.log("sidecar"))
    assert (own.passed().salt, scrape(metrics, "secret_stale")) == (salt_of("v1|prod|tenant|acme", new), {(): 1})


def test_rotating_needs_the_file_that_is_in_force(tmp_path):
    (notes := tmp_path / "notes").write_text("not a secret")
    for path in (notes, tmp_path / "mistyped"):
        assert saltgate("secret", "rotate", "--secret-file", path).returncode == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["not a secret"]


def test_serve_finds_the_files_that_the_commands_write_by_default(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".saltgate").mkdir()
    (tmp_path / ".saltgate/secret").write_text(SECRET)
    own.sidecar_addresses = [Address(str(own.sockets / "bare.sock"))]
    own.start("sidecar", [*SALTGATE, "serve", "--listen", *own.sidecar_addresses], os.environ)
    own.open()
    headers = {"api-key": saltgate("keys", "add", "globex").stdout.strip()}
    eventually(lambda: own.post(who=None, headers=headers).is_success)
    seen = own.engine.one()
    assert (seen.salt, "api-key" in seen.headers) == (salt_of("v1|prod|tenant|globex"), False)
    assert saltgate("tenants", "set", "globex", "--disable").returncode == 0
    eventually(lambda: own.post(who=None, headers=headers).status_code == 403)
