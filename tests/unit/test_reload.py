import errno
import json
import pickle
from itertools import count
from pathlib import Path

import pytest

from extproc.common.files import write_atomically
from extproc.sidecar import log, reload
from extproc.tenants import keys


def text(epoch):
    return b"version: 1\ntenants:\n  a: {epoch: %d}\n" % epoch


def epoch(followed):
    return pickle.loads(followed.snapshot).policies["a"].epoch


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tenants.yaml").write_bytes(text(0))
    return tmp_path / "tenants.yaml"


def test_a_passing_read_error_is_retried_and_reported_once(path, monkeypatch):
    failures = count()
    followed = reload.TenantsFile(path, failures.__next__)
    write_atomically(path, text(1))

    def unreadable(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", unreadable)
        followed.poll()
        followed.poll()
    assert (epoch(followed), followed.is_stale, next(failures)) == (0, True, 1)
    followed.poll()
    assert (epoch(followed), followed.is_stale) == (1, False)


def test_a_file_that_is_replaced_without_a_pause_is_loaded(path, monkeypatch):
    followed, epochs = reload.TenantsFile(path, int), count(2)
    write_atomically(path, text(1))
    monkeypatch.setattr(reload.time, "sleep", lambda _: write_atomically(path, text(next(epochs))))
    for expected in (1, 2, 3):
        followed.poll()
        assert (epoch(followed), followed.is_stale) == (expected, True)


def test_a_file_that_is_still_being_written_is_not_loaded(path, monkeypatch):
    followed = reload.TenantsFile(path, int)
    path.write_bytes(text(1))
    monkeypatch.setattr(reload.time, "sleep", lambda _: path.write_bytes(text(1) + b"  b:\n"))
    followed.poll()
    assert epoch(followed) == 0


def test_a_logged_value_is_cut_short_and_loses_any_key(capfd):
    log.log("info", "refused", tenant=keys.generate(), message="x" * 100_000)
    log.flush()
    line = json.loads(capfd.readouterr().err.splitlines()[-1])
    assert (line["tenant"], line["message"]) == ("sg-...", "x" * 400)
