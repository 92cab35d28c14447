"""One run of wrk against a rig."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass

from bench.rig import HERE, KEY, Rig


@dataclass(frozen=True)
class Run:
    requests: int
    seconds: float
    p50: float
    p99: float
    errors: int
    cpu_ms: float
    """For each request, in Envoy and the front end together."""

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def load(rig: Rig, path: str, body: bytes, connections: int, seconds: int) -> Run:
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk on PATH. Debian and Homebrew have it under that name.")
    (file := rig.sockets / "body").write_bytes(body)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"-s{HERE}/wrk.lua", rig.url + path]
    before = rig.cpu_seconds()
    output = subprocess.check_output(command, env=os.environ | {"BODY": str(file), "KEY": KEY}, text=True)
    used = rig.cpu_seconds() - before
    while True:  # requests that wrk left behind must not run into the next measurement
        before = rig.cpu_seconds()
        time.sleep(0.1)
        if rig.cpu_seconds() - before < 0.03:
            break
    figures = json.loads(output.splitlines()[-1])
    if figures["requests"] < 5 and not figures["errors"] and seconds < 30:  # too few to say anything
        return load(rig, path, body, connections, 3 * seconds)
    if figures["errors"] or not figures["requests"]:
        sys.exit(f"A run on {path} had {figures['errors']} errors in {figures['requests']} requests, so it is void.")
    return Run(**figures, cpu_ms=1000 * used / figures["requests"])
