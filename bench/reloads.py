"""What a large tenants file costs: edits, start-up, reloads and the rate of requests."""

import resource
import subprocess
import time
from statistics import median

import httpx

from bench.bodies import BODIES, CHAT
from bench.client import bystander, headers
from bench.rig import Rig
from bench.wrk import load
from extproc.isolation.identity import key_hash
from extproc.local.gateway import PYTHON

TENANTS = 100_000


def rate_ratio(ours: Rig, theirs: Rig, connections: int = 8) -> str:
    rates = [[load(rig, *BODIES["1 KB chat"], connections, 2).rate for rig in (ours, theirs)] for _ in range(9)]
    ratios = [a / b for a, b in rates]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def many_keys(engine: str) -> None:
    print(
        "| Tenants | Start-up | `keys add` | Then the key works in | `keys revoke` | Then it is refused in |", end=" "
    )
    print("Other tenant's requests that fail | Its worst ms |")
    with Rig() as few, Rig() as many:
        many.add_tenants(TENANTS - 2)
        for count, rig in ((2, few), (TENANTS, many)):
            print(f"| {count:,} | {' | '.join(_life_of_a_key(rig, engine))} |", flush=True)
        print(f"Requests a second with {TENANTS:,} tenants, as a share of two:", rate_ratio(many, few))


def _life_of_a_key(rig: Rig, engine: str) -> list[str]:
    started = time.perf_counter()
    rig.saltgate(engine)
    cells = [_took(started, rig.cpu_seconds())]
    with bystander(rig) as others:
        cells += _keys(rig, "add", "new", "--stdin"), _until(rig, 200)
        cells += _keys(rig, "revoke", key_hash(b"new")), _until(rig, 401)
    failed = sum(status != 200 for status, _ in others)
    return [*cells, f"{failed} of {len(others)}", f"{max(ms for _, ms in others):.0f}"]


def _keys(rig: Rig, *arguments: str) -> str:
    command = [*PYTHON, "-m", "extproc", "keys", *arguments, "--tenants", str(rig.state.tenants)]
    started, cpu = time.perf_counter(), _children_cpu_seconds()
    subprocess.run(command, input=b"new", check=True)
    return _took(started, _children_cpu_seconds() - cpu)


def _until(rig: Rig, status: int) -> str:
    """How long it is before a request with the new key gets `status`."""
    started = time.perf_counter()
    with httpx.Client(base_url=rig.url, verify=rig.tls, headers=headers("new"), trust_env=False) as client:
        while client.post(CHAT, content=b"{}").status_code != status:
            if time.perf_counter() - started > 60:
                raise TimeoutError(f"the new key never got status {status}")
            time.sleep(0.05)
    return f"{time.perf_counter() - started:.1f} s"


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _took(started: float, cpu_seconds: float) -> str:
    return f"{time.perf_counter() - started:.1f} s ({cpu_seconds:.1f})"
