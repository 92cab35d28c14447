"""docs/walkthrough.md in one shell. Only its ports are changed."""

import re
import tempfile
from pathlib import Path

from extproc.local.child import free_port
from tests.common import ROOT
from tests.manual.pages import blocks, run


def test_every_command_works_and_shows_what_the_page_says():
    ports = {port: str(free_port()) for port in ("8000", "9464", "10000")}

    def moved(text):
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda found: ports[found[0]], text)

    with tempfile.TemporaryDirectory() as name:  # pytest's folders are too long for a socket's path
        folder = Path(name)
        (folder / "docs").mkdir()
        (folder / "docs/practice.yaml").write_text(moved((ROOT / "docs/practice.yaml").read_text()))
        output = run(["bash", "-ec", moved("".join(blocks("docs/walkthrough.md", "sh")))], folder)
        report = (folder / "build/practice/audit.html").read_text()
    shown = ("support bot", '"would_refuse"', "x-cache-scope: tenant", '"code": "no_key"', "The home page", "isolated")
    assert re.search(".*".join(shown), output, re.DOTALL), output
    assert "isolated" in report
