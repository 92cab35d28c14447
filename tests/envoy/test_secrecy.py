"""Nothing that must stay private appears in a log or a reply."""

import json

from tests.common import SECRET, eventually
from tests.people import KEYS

PROMPT = "the-patient-has-a-rare-condition"


def test_no_secret_salt_key_or_prompt_in_any_log_or_reply(own):
    own.start_sidecar(env={"VLLM_API_KEY": "the-engine-key"})
    own.open()
    good = {"prompt": PROMPT, "cache_salt": PROMPT, PROMPT: 1}
    bodies = [good, good | {"previous_response_id": PROMPT}, f'{{"{PROMPT}', f'"{PROMPT}"', b"\xff" + PROMPT.encode()]
    header_sets = [{}, {"x-cache-session": PROMPT}, {"x-cache-scope": PROMPT}, {"content-type": PROMPT}]
    header_sets += [{"x-api-key": KEYS["globex"]}, {"x-cache-scope": "request"}]
    replies = [
        own.post(path, body, who, headers)
        for path in ("/v1/responses", f"/v1/messages?key={KEYS['bob']}", "/closed")
        for who in ("acme", "nurse", "former")
        for body in bodies
        for headers in header_sets
    ]
    replies.append(own.post(who=None, headers={"authorization": "Bearer a-mistyped-key"}))
    eventually(lambda: len(own.events("envoy")) == len(replies))
    salts = {seen.salt for seen in own.engine.take()}
    own.close()

    assert len(salts) > 4
    assert {200, 400, 401, 403, 404, 415} <= {reply.status_code for reply in replies}
    assert any(event["event"] == "refused" for event in own.events())
    everything = own.log("sidecar") + own.log("envoy") + own.state.envoy_config.read_text()
    everything += "".join(reply.text + json.dumps(dict(reply.headers)) for reply in replies)
    private = [SECRET, PROMPT, "the-engine-key", "a-mistyped-key", *KEYS.values(), *salts]
    assert [text for text in private if text in everything] == []
