"""Several replicas behind envoy/envoy.yaml."""

import ssl
from collections import Counter
from contextlib import ExitStack

import pytest

from extproc.local import certs
from tests.common import eventually
from tests.configs import EnvoyConfig
from tests.people import TENANTS, bearer
from tests.servers import Recorder, serving
from tests.site import Site

AUDITORS = ("globex", "nurse")


def start(site, engines, config=None):
    site.engines = engines
    if not site.sidecar_addresses:
        site.start_sidecar()  # without --upstream, so that any model's name passes
    return site.open(config, [f"http://{engine.address}" for engine in engines])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("fleet")) as site:
        tenants = TENANTS
        for name in ("globex", "clinic"):
            tenants = tenants.replace(f"  {name}:\n", f"  {name}:\n    audit: true\n")
        site.state.tenants.write_text(tenants)
        yield start(site, [site.start_recorder() for _ in range(4)])


@pytest.fixture
def fleet(shared, request):
    shared.topic = request.node.name  # the tests share a sidecar, which spreads a prompt that it has often seen
    for engine in shared.engines:
        engine.take()
        engine.reply_headers = {}
    return shared


@pytest.fixture
def another(own, shared, request):
    own.sidecar_addresses, own.topic = shared.sidecar_addresses, request.node.name
    return own


def reached(site, *args, **options):
    """The number of the one replica that got the request. The reply is left in `site.reply`."""
    site.reply = site.post(*args, **options)
    assert site.reply.status_code == 200, site.reply.text
    (number,) = [number for number, engine in enumerate(site.engines) if engine.take()]
    return number


def places(site, count, **options):
    return [reached(site, body={"prompt": f"{site.topic} {number}"}, **options) for number in range(count)]


def messages(opening, turn):
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"And {turn}?"}]
    return [{"role": "user", "content": opening}, *later * turn]


CONVERSATIONS = {
    "/v1/chat/completions": lambda opening, turn: {"messages": messages(opening, turn)},
    "/v1/messages": lambda opening, turn: {"system": "Be brief.", "messages": messages(opening, turn)},
    "/v1/responses": lambda opening, turn: {"input": messages(opening, turn) if turn else opening},
    "/v1/completions": lambda opening, turn: {"prompt": opening * 1000 + " and more" * turn},
}


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_every_turn_of_a_conversation_reaches_one_replica(fleet, path):
    homes = [{reached(fleet, path, CONVERSATIONS[path](f"{path} {n}", turn)) for turn in range(3)} for n in range(12)]
    assert [len(home) for home in homes] == [1] * 12
    assert len(set.union(*homes)) > 1


def test_two_audit_tenants_meet_and_other_tenants_go_their_own_way(fleet):
    one, two, plain = (places(fleet, 20, who=who) for who in (*AUDITORS, "acme"))
    assert one == two != plain


def test_only_audit_tenants_learn_the_replica_whatever_it_sends(fleet):
    for engine in fleet.engines:
        engine.reply_headers = {"x-cache-replica": "its own", "location": f"http://{engine.address}/"}
    for number in range(6):
        engine = fleet.engines[reached(fleet, body={"prompt": str(number)}, who="globex")]
        assert fleet.reply.headers.get_list("x-cache-replica") == [str(engine.address)]
    reached(fleet, headers={"x-cache-replica": "mine"})
    for reply in (fleet.reply, fleet.client.get("/v1/models", headers=bearer("acme")), fleet.post(who=None)):
        assert "x-cache-replica" not in reply.headers
        assert "127.0.0.1" not in str(reply.headers.raw) + reply.text
    assert "x-cache-replica" not in fleet.post(body=b"{", who="globex").headers


@pytest.mark.parametrize(("model", "logged"), [('a"\n%é', 'a"\n%é'), ("m" * 9000, None)], ids=["text", "too long"])
def test_the_log_has_the_user_the_model_and_the_replica(fleet, model, logged):
    engine = fleet.engines[reached(fleet, body={"model": model}, who="app", headers={"x-openwebui-user-id": "u" * 300})]
    line = fleet.line_of(fleet.reply)
    assert (line["user"], line["model"], line["replica"]) == ("u" * 256, logged, str(engine.address))


def test_conversations_spread_and_only_a_replicas_own_move_when_it_goes_or_comes(another):
    config = EnvoyConfig()
    config.cluster("vllm")["health_checks"][0].update(interval="0.1s", no_traffic_interval="0.1s")
    site = start(another, [another.start_recorder() for _ in range(4)], config)
    before = places(site, 160)
    assert len(shares := Counter(before)) == 4
    assert max(shares.values()) < 70

    site.engines[3].healthy = False
    eventually(lambda: not site.healthy())
    eventually(lambda: 3 not in places(site, 40, who="globex"))  # not as acme, whose repeats would count as a crowd
    without = places(site, 160)
    assert 3 not in without
    moved = sum(old != new for old, new in zip(before, without, strict=True) if old != 3)
    assert moved <= 8  # Maglev moves a few, and a plain hash would move about 80

    site.engines[3].healthy = True
    eventually(lambda: 3 in places(site, 40, who="globex"))
    assert places(site, 160) == before


def test_each_replica_gets_its_own_names_also_on_a_retry_and_no_error_names_one(another, tmp_path):
    authority = certs.new_authority()
    (tmp_path / "ca.pem").write_bytes(authority.certificate_pem)

    def replica(stack, host, certified=None):
        engine, context = Recorder(), None
        engine.server_names = set()
        if certified:
            pair = certs.issue(authority, [certified])
            (tmp_path / "pair.pem").write_bytes(pair.certificate_pem + pair.key_pem)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tmp_path / "pair.pem")
            context.sni_callback = lambda _socket, name, _context: engine.server_names.add(name)
        engine.authority = f"{host}:{stack.enter_context(serving(engine.app, context))}"
        engine.url = f"{'https' if certified else 'http'}://{engine.authority}"
        return engine

    config = EnvoyConfig()
    config.cluster("vllm")["health_checks"][0].update(interval="600s", no_traffic_interval="600s")  # one, at the start
    with ExitStack() as lasting:
        hosts = [("localhost", "localhost"), ("127.0.0.1", "127.0.0.1"), ("localhost",)]
        engines = [replica(lasting, *each) for each in hosts]
        impostor = replica(lasting, "localhost", "127.0.0.1")  # its certificate would do for another replica
        with ExitStack() as brief:
            dying = replica(brief, "localhost", "localhost")
            site = another.open(config, [each.url for each in (*engines, impostor, dying)], tmp_path / "ca.pem")
            eventually(lambda: site.stats("vllm.membership_healthy")["cluster.vllm.membership_healthy"] == 4)
        assert [site.post(body={"prompt": str(number)}).status_code for number in range(60)] == [200] * 60
        assert eventually(lambda: site.stats("cluster.vllm.upstream_rq_retry$")["cluster.vllm.upstream_rq_retry"])
    for engine in engines:
        assert {seen.headers["host"] for seen in engine.take()} == engine.checked_as == {engine.authority}
    assert [engine.server_names for engine in engines] == [{"localhost"}, {None}, set()]
    assert (impostor.take(), impostor.checked_as) == ([], set())

    for who in ("acme", "globex"):
        reply = site.post(who=who)
        assert (reply.status_code, reply.headers.get("x-cache-replica")) == (503, None)
        assert not any(name in str(reply.headers.raw) + reply.text for name in ("127.0.0.1", "localhost"))


def test_a_tenant_whose_requests_fail_ejects_no_replica(fleet):
    before = places(fleet, 20, who="globex")
    assert {fleet.post(body={"prompt": str(n)}, headers={"x-fail": "1"}).status_code for n in range(100)} == {500}
    assert places(fleet, 20, who="globex") == before


def test_one_hot_prompt_spreads_and_questions_on_a_document_stay_together(fleet):
    assert len({reached(fleet, body={"prompt": "The same each time."}) for _ in range(40)}) > 1
    for number in range(4):
        system = {"role": "system", "content": f"Document {number}. " * 1000}
        bodies = [{"messages": [system, {"role": "user", "content": f"Question {n}?"}]} for n in range(5)]
        assert len({reached(fleet, "/v1/chat/completions", body) for body in bodies}) == 1
