import hmac
import re
from itertools import permutations
from typing import get_args
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.common.problem import Problem
from extproc.isolation import salt
from extproc.isolation.identity import Identity, Policy
from extproc.isolation.scope import Scope
from extproc.sidecar.secret import load_secret
from tests import common
from tests.unit.rules import SECRET


@pytest.mark.parametrize("case", common.SALTS["vectors"], ids=lambda case: case["message"])
def test_the_pinned_salts_never_change(case):
    identity = Identity(case["tenant"], case["user"], Policy(epoch=case["epoch"]))
    parts = (case["deployment"], Scope[case["scope"]], identity, case["session"])
    assert salt.message(*parts) == case["message"]
    assert salt.derive(SECRET, *parts) == case["salt"]


def test_request_scope_is_fresh_each_time_and_vllm_accepts_its_form():
    salts = {salt.derive(SECRET, "prod", Scope.request, Identity("acme"), None) for _ in range(100)}
    assert len(salts) == 100
    assert all(re.fullmatch(r"[\w-]{43}", each, re.ASCII) for each in salts)


@pytest.mark.parametrize("scope", [Scope.user, Scope.session])
def test_a_missing_id_gives_no_salt_at_all(scope):
    with pytest.raises(ValueError, match="no id"):
        salt.derive(SECRET, "prod", scope, Identity("acme"), None)


ids = st.lists(st.sampled_from(["a", "|", "/", "%", "%2F", "@", "1", "é", " ", "user"]), min_size=1, max_size=4).map(
    "".join
)
common_parts = (ids.map(lambda text: text.replace("|", "-")), st.integers(0, 11), ids)
callers = (
    st.tuples(st.just(Scope.tenant), *common_parts, st.none(), st.none())
    | st.tuples(st.just(Scope.user), *common_parts, ids, st.none())
    | st.tuples(st.just(Scope.session), *common_parts, st.none() | ids, ids)
)


@settings(max_examples=1000)
@given(callers)
def test_two_callers_never_give_one_message(caller):
    """The caller can be read back out of the message, so no other caller has it."""
    scope, deployment, epoch, tenant, user, session = caller
    message = salt.message(deployment, scope, Identity(tenant, user, Policy(epoch=epoch)), session)

    _, read_deployment, label, scope_id = message.split("|", 3)
    name, _, read_epoch = label.partition("@")
    read_ids = [scope_id] if name == "tenant" else [unquote(part) or None for part in scope_id.split("/")]
    assert (Scope[name], read_deployment, int(read_epoch or 0), *[*read_ids, None, None][:3]) == caller


def test_the_secret_does_not_print_itself():
    assert f"{SECRET} {SECRET!r}" == "Secret() Secret()"


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\r\n", "  {}  "])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_secret_file_works_as_people_save_it(tmp_path, text, case):
    (tmp_path / "secret").write_text(text.format(case(common.SECRET)), newline="")
    assert load_secret(tmp_path / "secret") == SECRET


@pytest.mark.parametrize("content", [b"", b"ab" * 31, b"ab" * 32 + b"a", b"zy" * 32, ("ab" * 32).encode("utf-16")])
def test_a_bad_secret_is_refused_without_being_quoted(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(Problem, match="hex digits") as caught:
        load_secret(tmp_path / "secret")
    assert not re.search("abab|zyzy", str(caught.value))


def test_two_different_secrets_are_refused(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(common.SECRET)
    monkeypatch.setenv("CACHE_SALT_SECRET", "ff" * 32)
    with pytest.raises(Problem, match="different secrets"):
        load_secret(tmp_path / "secret")


def test_the_fingerprint_is_that_of_the_first_release():
    assert SECRET.keyed("fingerprint") == hmac.digest(bytes.fromhex(common.SECRET), b"fingerprint", "sha256")


def test_keyed_values_differ_wherever_their_parts_do():
    parts = [(), ("",), ("", ""), ("ab",), ("a", "b"), ("a\0", "b"), ("\ud83d",)]
    assert len({SECRET.keyed("fingerprint", *each) for each in parts}) == len(parts)
    assert [(a, b) for a, b in permutations(["v1|", *get_args(salt.Purpose)], 2) if a.startswith(b)] == []
