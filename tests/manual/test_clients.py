"""docs/clients.md, against `saltgate up`."""

import json
import re
import sys

import pytest

from tests.envoy.test_up import add_key, running
from tests.manual.pages import blocks, run

PAGE = "docs/clients.md"
ANSWER = "This is the stand-in engine."


@pytest.fixture
def variables(tmp_path):
    """They stand for the page's first command, whose values are placeholders."""
    state = tmp_path / "state"
    key = add_key(state)
    with running(state) as up:
        given = {"LLM_URL": up.url, "LLM_KEY": key, "LLM_MODEL": "stand-in"}
        assert re.findall(r"(\w+)=", blocks(PAGE, "sh")[0]) == list(given)
        yield given | {"SSL_CERT_FILE": state / "ca.pem", "CURL_CA_BUNDLE": state / "ca.pem"}


def test_the_curl_line_and_the_sdks_work_and_show_what_the_page_says(variables, tmp_path):
    output = run(["bash", "-ec", "exec 2>/dev/null\n" + "".join(blocks(PAGE, "sh")[1:])], tmp_path, **variables)
    assert json.loads(output)["choices"][0]["message"]["content"].startswith(ANSWER)

    output = run([sys.executable, "-W", "ignore", "-c", "".join(blocks(PAGE, "python"))], tmp_path, **variables)
    *answers, scope, first, second = output.splitlines()
    assert [each.startswith(ANSWER) for each in answers] == [True] * 3
    assert (scope, first) == ("session", "0 cached tokens")
    assert int(second.split()[0]) > 800
