"""Who can reach the sidecar: the mode of its sockets, and mutual TLS."""

import os
import signal
import socket
import ssl
import stat
import struct
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from extproc.commands.cli import main
from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.local import certs
from extproc.local.child import free_port
from extproc.sidecar.config import TlsFiles
from extproc.sidecar.transport import MutualTls
from tests.common import SALTGATE, SECRET, eventually, saltgate
from tests.configs import EnvoyConfig
from tests.site import Site

SERVERS, CLIENTS, STRANGERS = (certs.new_authority() for _ in range(3))
ENVOY = certs.issue(CLIENTS, ["envoy"])


def serve(site, addresses, *flags):
    flags += ("--listen", addresses[0], "--workers", len(addresses), "--tenants", site.state.tenants)
    site.sidecar = site.start("sidecar", (*SALTGATE, "serve", "--secret-file", site.state.secret, *flags), os.environ)
    site.sidecar.wait_until(lambda: all(map(Address.accepts, addresses)))
    site.sidecar_addresses = addresses


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def worker_on(address):
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(address.host)
        return struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def test_every_socket_has_the_mode_in_a_new_folder_also_after_its_worker_is_replaced(own):
    addresses = Address(str(own.sockets / "new/folder/s.sock")).for_workers(2)
    before = os.umask(0o077)
    try:
        serve(own, addresses, "--socket-mode", "660")
    finally:
        os.umask(before)
    assert [mode(address.host) for address in addresses] == [0o660, 0o660]
    assert mode(own.sockets / "new") == mode(own.sockets / "new/folder") == 0o755

    eventually(lambda: [event["event"] for event in own.events()].count("serving") == 2)
    assert own.open().passed().salt  # a worker that is killed while it starts would end the sidecar
    os.chmod(addresses[1].host, 0o600)  # so that the old socket can't pass for the new one
    os.kill(worker_on(addresses[1]), signal.SIGKILL)
    eventually(lambda: [event["event"] for event in own.events()].count("serving") == 3)
    assert mode(addresses[1].host) == 0o660
    assert own.passed().salt


def test_a_folder_that_cannot_be_made_gets_its_cause(tmp_path):
    (tmp_path / "file").touch()
    run = saltgate("serve", "--listen=unix:file/new/s", cwd=tmp_path, env=os.environ | {"CACHE_SALT_SECRET": SECRET})
    assert run.returncode == 1
    assert "Can't make the folder for unix:file/new/s: Not a directory." in run.stderr


def write_files(folder, client_ca=CLIENTS):
    pair, files = certs.issue(SERVERS, ["saltgate"]), TlsFiles(folder / "crt", folder / "key", folder / "ca")
    files.cert.write_bytes(pair.certificate_pem)
    files.key.write_bytes(pair.key_pem)
    files.client_ca.write_bytes(client_ca.certificate_pem)
    return files


def free_pair():
    """Workers take consecutive ports."""
    while True:
        addresses = Address("127.0.0.1", free_port()).for_workers(2)
        with suppress(Problem):
            addresses[1].require_free("--listen")
            return addresses


def serve_tls(site, files, addresses):
    flags = ("--tls-cert", files.cert, "--tls-key", files.key, "--tls-client-ca", files.client_ca)
    serve(site, addresses, *flags)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Two workers. Their files have a byte order mark and CRLF."""
    with Site(folder := tmp_path_factory.mktemp("tls")) as site:
        files = write_files(folder)
        for path in vars(files).values():
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
        serve_tls(site, files, free_pair())
        yield site.sidecar_addresses


def calling_with(pair, tls=True):
    config = EnvoyConfig()
    names = [{"san_type": "DNS", "matcher": {"exact": "saltgate"}}]
    trust = {"trusted_ca": inline(SERVERS.certificate_pem), "match_typed_subject_alt_names": names}
    context = {"alpn_protocols": ["h2"], "validation_context": trust}
    if pair:
        context["tls_certificates"] = [
            {"certificate_chain": inline(pair.certificate_pem), "private_key": inline(pair.key_pem)}
        ]
    kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext"
    if tls:
        typed = {"@type": kind, "common_tls_context": context}
        config.cluster("saltgate")["transport_socket"] = {"name": "tls", "typed_config": typed}
    return config


def inline(pem):
    return {"inline_string": pem.decode()}


def test_envoy_with_its_certificate_is_served(own, guarded):
    own.sidecar_addresses = guarded
    assert own.open(calling_with(ENVOY)).passed().salt


@pytest.mark.parametrize(
    ("pair", "tls"),
    [(None, True), (certs.issue(STRANGERS, ["envoy"]), True), (None, False)],
    ids=["no certificate", "a stranger's", "plain text"],
)
def test_any_other_envoy_is_not(own, guarded, pair, tls):
    own.sidecar_addresses = guarded
    config = calling_with(pair, tls)
    del config.cluster("saltgate")["health_checks"], config.ext_proc["grpc_service"]["retry_policy"]
    assert own.open(config).refused().status_code == 503


def shown_to(pair, address, folder):
    """The sidecar's certificate, or None if it turns this client away."""
    context = ssl.create_default_context(cadata=SERVERS.certificate_pem.decode())
    if pair:
        (folder / "client.pem").write_bytes(pair.certificate_pem + pair.key_pem)
        context.load_cert_chain(folder / "client.pem")
    context.set_alpn_protocols(["h2"])
    try:
        with context.wrap_socket(
            socket.create_connection((address.host, address.port)), server_hostname="saltgate"
        ) as tls:
            shown = ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))
            return shown if tls.recv(1) else None
    except (ssl.SSLError, ConnectionError):
        return None


def test_every_worker_asks_for_the_certificate(guarded, tmp_path):
    clients = (ENVOY, None, certs.issue(STRANGERS, ["envoy"]))
    served = [[bool(shown_to(pair, address, tmp_path)) for pair in clients] for address in guarded]
    assert served == [[True, False, False]] * 2


def test_renewed_files_take_effect_once_they_match(own, tmp_path):
    serve_tls(own, files := write_files(tmp_path), [address := Address("127.0.0.1", free_port())])
    first = files.cert.read_text()
    files.key.write_bytes(ENVOY.key_pem)
    assert [shown_to(ENVOY, address, tmp_path) for _ in range(2)] == [first, first]

    write_files(tmp_path, client_ca=STRANGERS)
    assert shown_to(certs.issue(STRANGERS, ["envoy"]), address, tmp_path) == files.cert.read_text() != first
    assert shown_to(ENVOY, address, tmp_path) is None
    eventually(lambda: "tls_reloaded" in own.log("sidecar"))
    assert own.log("sidecar").count("is not the key of") == 1


def test_a_file_that_changes_during_a_handshake_is_judged_once_in_each_version(tmp_path, monkeypatch):
    def read_while_it_is_written(path):
        content = read(path)
        if path == files.key:
            path.write_bytes(ENVOY.key_pem)
        return content

    tls, read, messages = MutualTls(files := write_files(tmp_path)), Path.read_bytes, []
    files.key.write_bytes(b"")
    monkeypatch.setattr(Path, "read_bytes", read_while_it_is_written)
    monkeypatch.setattr("extproc.sidecar.transport.log", lambda *_, message: messages.append(message))
    assert [tls._renewed() for _ in range(3)] == [None] * 3
    empty, mismatched = messages
    assert ("does not hold" in empty, "is not the key of" in mismatched) == (True, True)


ENCRYPTED = ENVOY.key.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cert", None, "Can't read --tls-cert .*No such file"),
        ("cert", ENVOY.certificate.public_bytes(serialization.Encoding.DER), "--tls-cert .* a PEM certificate"),
        ("key", ENCRYPTED, "--tls-key .* an unencrypted PEM key"),
        ("key", ENVOY.key_pem, "--tls-key .* is not the key of"),
        ("client_ca", b"", "--tls-client-ca .* a PEM certificate"),
    ],
    ids=["missing", "DER", "encrypted", "another key", "empty"],
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, cause):
    path = getattr(files := write_files(tmp_path), name)
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(Problem, match=cause):
        MutualTls(files)


def test_an_expired_certificate_stops_the_start(tmp_path):
    files, name = write_files(tmp_path), ENVOY.certificate.subject
    dates = datetime(2020, 1, 1, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)
    old = x509.CertificateBuilder(name, name, ENVOY.key.public_key(), 1, *dates)
    files.cert.write_bytes(
        certs.Pair(old.sign(ENVOY.key, ENVOY.certificate.signature_hash_algorithm), None).certificate_pem
    )
    files.key.write_bytes(ENVOY.key_pem)
    flags = ("--tls-cert", files.cert, "--tls-key", files.key, "--tls-client-ca", files.client_ca)
    run = saltgate(
        "serve", "--listen", f"127.0.0.1:{free_port()}", *flags, env=os.environ | {"CACHE_SALT_SECRET": SECRET}
    )
    assert run.returncode == 1
    assert "expired on 2021-01-01" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tls-cert a --tls-key b", "go together"),
        ("--tls-client-ca c", "go together"),
        ("--listen unix:s --tls-cert a --tls-key b --tls-client-ca c", "needs --listen HOST:PORT"),
        ("--socket-mode 660", "needs --listen unix:PATH"),
        *((f"--listen unix:s --socket-mode {text}", "octal") for text in ("680", "66", "060", "4660", "rw")),
    ],
)
def test_flags_that_would_guard_nothing_are_usage_errors(flags, cause):
    run = CliRunner().invoke(main, ["serve", *flags.split()])
    assert (run.exit_code, cause in run.stderr) == (2, True)
