"""Labels and dates on keys, and what `keys add` and `keys list` say."""

import json
import os
import pty
import subprocess
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from click.testing import CliRunner

from extproc.commands.cli import main
from extproc.common.problem import Problem
from extproc.isolation import identity
from extproc.isolation.identity import Key
from extproc.tenants import file as tenants
from extproc.tenants import keys
from tests.common import SALTGATE

A, B, C = "a" * 64, "b" * 64, "c" * 64
FILE = f"""version: 1
tenants:
  acme:
    keys:
      - {{sha256: {A}, user: alice, label: billing app, created: 2026-01-05, expires: 2026-03-01}}
      - {{sha256: {B}, user_header: x-user, expires: 2026-03-02}}
  former-customer: {{disabled: true, keys: [{{sha256: {C}}}]}}
"""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    class Clock:
        time = datetime(2026, 3, 1, tzinfo=UTC)

        @classmethod
        def now(cls, zone=None):
            return cls.time.astimezone(zone or timezone(timedelta(hours=-8)))

    monkeypatch.setattr(identity, "datetime", Clock)
    return Clock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.fixture
def run(path):
    return lambda *arguments: CliRunner().invoke(main, ["keys", *arguments, "--tenants", str(path)])


def key_with(path, fields):
    path.write_text(f"version: 1\ntenants:\n  acme:\n    keys:\n      - sha256: {A}\n        {fields}\n")
    return tenants.load(path).keys[A]


def test_a_key_stops_at_the_start_of_its_day_in_utc(clock):
    key = Key("acme", expires=date(2026, 3, 1))
    assert key.is_expired
    clock.time -= timedelta(seconds=1)
    assert not key.is_expired


@pytest.mark.parametrize(
    "text",
    ["2027-03-01", '"2027-03-01"', "'2027-3-1'", "2027/03/01", "2027-03-01T00:00:00Z", "2027-03-01 00:00:00 +00:00"],
)
def test_dates_as_people_type_them(path, text):
    assert key_with(path, f"expires: {text}").expires == date(2027, 3, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "year-month-day, such as") for text in ("01/03/2027", "1 March 2027", "20270301", "90d", "never", "")),
        ("[2027-03-01]", "year-month-day, such as"),
        ("2027-02-30", "does not exist"),
        ("2027-31-01", "does not exist"),
        ("2027-03-01 18:00", "without a time"),
        ("2027-03-01T00:00:00+02:00", "without a time"),
    ],
)
@pytest.mark.parametrize("field", ["created", "expires"])
def test_a_date_in_doubt_is_refused_with_its_line_and_cause(path, field, text, cause):
    with pytest.raises(Problem, match=f"line 6: {field} .*{cause}"):
        key_with(path, f"{field}: {text}")


@pytest.mark.parametrize(
    ("text", "label"), [("2026", "2026"), ("no", "no"), ('"a\\tb\\nc"', "a b c"), ('"\\e[2J"', "[2J"), ("", None)]
)
def test_a_label_is_one_line_of_text(path, text, label):
    assert key_with(path, f"label: {text}").label == label


@pytest.mark.parametrize(("text", "day"), [("90d", date(2026, 5, 30)), ("2026-03-02", date(2026, 3, 2))])
def test_add_writes_the_label_and_both_dates(run, path, text, day):
    label = 'Müller\'s "app": {x} # 1'
    assert run("add", "acme", "--label", label, "--expires", text).exit_code == 0
    assert [*tenants.load(path).keys.values()] == [Key("acme", label=label, created=date(2026, 3, 1), expires=day)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--expires", "2026-03-01"], "after today"),
        (["--expires", "0d"], "after today"),
        (["--expires", "3m"], "such as 90d"),
        (["--label", keys.generate()], "is an API key"),
    ],
    ids=["today", "no days", "months", "a key as the label"],
)
def test_add_refuses(run, path, flags, cause):
    result = run("add", "acme", *flags)
    assert (cause in result.stderr, result.stdout, path.exists()) == (True, "", False)


def test_add_says_what_is_new_and_prints_only_the_key(run, path):
    first, again, other = run("add", "acme"), run("add", "acme"), run("add", "acne")
    assert first.stderr == f"Created the file {path}.\nAdded the new tenant 'acme'.\n"
    assert (again.stderr, other.stderr) == ("", "Added the new tenant 'acne'.\n")
    assert identity.GENERATED_KEY.fullmatch(first.stdout.strip())
    path.write_text(FILE)
    assert "This tenant is disabled" in run("add", "former-customer").stderr


def test_list_in_a_pipe_for_one_tenant_and_as_json(run, path):
    path.write_text(FILE)
    assert run("list").stdout.splitlines() == [
        f"{A[:12]}\tacme\talice\texpired\t2026-01-05\t2026-03-01\tbilling app",
        f"{B[:12]}\tacme\theader:x-user\tactive\t-\t2026-03-02\t-",
        f"{C[:12]}\tformer-customer\t-\tdisabled\t-\t-\t-",
    ]
    first, second = json.loads(run("list", "acme", "--json").stdout)
    assert first == {
        "id": A[:12],
        "tenant": "acme",
        "user": "alice",
        "user_header": None,
        "label": "billing app",
        "created": "2026-01-05",
        "expires": "2026-03-01",
        "state": "expired",
    }
    assert (second["user"], second["user_header"]) == (None, "x-user")
    assert "has no tenant 'acne'" in run("list", "acne").stderr


def test_list_on_a_terminal_is_aligned_under_heads(path):
    path.write_text(FILE.replace("2026-03-02", "2999-03-02"))
    ours, theirs = pty.openpty()
    subprocess.run([*SALTGATE, "keys", "list", "--tenants", path], stdout=theirs, check=True)
    os.close(theirs)
    with open(ours) as terminal:
        lines = [terminal.readline().rstrip() for _ in range(4)]
    assert lines == [
        "ID            TENANT           USER           STATE     CREATED     EXPIRES     LABEL",
        "aaaaaaaaaaaa  acme             alice          expired   2026-01-05  2026-03-01  billing app",
        "bbbbbbbbbbbb  acme             header:x-user  active    -           2999-03-02  -",
        "cccccccccccc  former-customer  -              disabled  -           -           -",
    ]
