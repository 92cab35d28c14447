"""Runs what a page of the manual prints."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from tests.common import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder, **variables):
    """What it printed. It must succeed, and whatever it left running is ended."""
    with (folder / "output").open("w+") as output:
        env = os.environ | {name: str(value) for name, value in variables.items()}
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen(command, cwd=folder, env=env, **options)
        try:
            process.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text = (folder / "output").read_text()
    assert process.returncode == 0, text
    return text
