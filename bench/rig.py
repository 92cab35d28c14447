"""The front ends that are measured. Each stands behind an Envoy of its own that runs envoy/envoy.yaml, on loopback."""

import json
import os
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

import psutil

from extproc.common.address import Address
from extproc.common.files import write_atomically
from extproc.common.upstream import Upstream
from extproc.envoy import shipped
from extproc.envoy.config import Config, ConfigFile
from extproc.envoy.gateway import listener
from extproc.envoy.gateway.replicas import set_replicas
from extproc.isolation.identity import Key, key_hash
from extproc.local.child import Child, free_port
from extproc.local.gateway import PYTHON, Gateway, find_envoy
from extproc.local.state import State
from extproc.tenants import keys

HERE = Path(__file__).parent
KEY, OTHER_KEY = "sk-bench-key-of-acme", "sk-bench-key-of-globex"


def extract(commit: str) -> Path:
    """The commit's files, in a folder of build/ that is named after its hash."""

    def git(*words: str) -> bytes:
        return subprocess.run(["git", *words], cwd=HERE.parent, stdout=subprocess.PIPE, check=True).stdout

    name = git("rev-parse", "--short", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
    folder = HERE.parent / "build/commits" / name
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=git("archive", name), check=True)
    if not all((folder / file).exists() for file in ("extproc/__main__.py", "envoy/envoy.yaml")):
        raise ValueError("it has no sidecar or no envoy/envoy.yaml")  # the installed sidecar would run in its name
    return folder


def tenant_names(count: int) -> list[str]:
    """Each name is also its tenant's key, and is long enough for the shield to count it as one."""
    return [f"bench-tenant-{number:06}" for number in range(count)]


def read_config(path: Path) -> Config:
    return ConfigFile(path.read_bytes(), path.name).configs[0]


def unlimited_config() -> Config:
    """envoy/envoy.yaml with a rate that no benchmark reaches. The filter still runs, so its cost is measured."""
    text = shipped.read("envoy.yaml").replace("6000, tokens_per_fill: 200,", "1000000, tokens_per_fill: 1000000,")
    return ConfigFile(text.encode(), "envoy.yaml").configs[0]


class Rig(Gateway):
    def __init__(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="saltgate-bench-")
        super().__init__(State(Path(folder.name)), logs=Path(folder.name))
        self.enter_context(folder)
        self.state.prepare()
        keys.add(self.state.tenants, KEY, Key("acme"))
        keys.add(self.state.tenants, OTHER_KEY, Key("globex"))
        self.fronts: list[Child] = []

    def instant_engine(self) -> str:
        port, config = free_port(), self.sockets / "engine.yaml"
        config.write_text((HERE / "engine.yaml").read_text().replace("PORT", str(port)))
        self._server("engine", [find_envoy(), "-c", config, "--disable-hot-restart", "--concurrency", 1], port)
        return f"http://127.0.0.1:{port}"

    def saltgate(self, engine: str, workers: int = 1, like_up: bool = False, limits_rate: bool = False) -> Self:
        self.fronts.append(self.start_sidecar(workers=workers))
        config = shipped.new_config() if limits_rate else unlimited_config()
        if like_up:
            listener.shrink_buffers(config)
        return self._envoy(config, engine)

    def add_tenants(self, count: int) -> list[str]:
        names = tenant_names(count)
        entries = "".join(f'  {name}:\n    keys:\n      - {{sha256: "{key_hash(name.encode())}"}}\n' for name in names)
        write_atomically(self.state.tenants, self.state.tenants.read_bytes() + entries.encode())
        return names

    def commit(self, engine: str, folder: Path) -> Self:
        """An extracted commit's sidecar behind its own listener, on the libraries and the Envoy that are installed."""
        self.fronts.append(self.start_sidecar(env={"PYTHONPATH": str(folder)}))
        return self._envoy(read_config(folder / "envoy/envoy.yaml"), engine)

    def floor(self, engine: str, kind: str = "tuned") -> Self:
        self.fronts.append(self.start_sidecar(program=[HERE / "floor.py"], env={"FLOOR": kind}))
        return self._envoy(unlimited_config(), engine)

    def envoy_alone(self, engine: str) -> Self:
        config = shipped.new_config()
        next(config.managers())[2].http_filters = [shipped.ROUTER_FILTER.data]
        cluster = config.required_cluster("vllm")
        del cluster.health_checks, cluster.http_options.http_filters
        return self._envoy(config, engine)

    def fastapi(self, engine: str) -> Self:
        port = free_port()
        command = [*PYTHON, "-m", "uvicorn", "--app-dir", HERE, "fastapi_front:app", "--port", port, "--no-access-log"]
        self.fronts.append(self._server("fastapi", command, port, ENGINE_URL=engine, KEY=KEY))
        return self.envoy_alone(f"http://127.0.0.1:{port}")

    def litellm(self, engine: str, program: Path) -> Self:
        port, config = free_port(), self.sockets / "litellm.yaml"
        model = {"model_name": "m", "litellm_params": {"model": "hosted_vllm/m", "api_base": f"{engine}/v1"}}
        config.write_text(json.dumps({"model_list": [model], "general_settings": {"master_key": KEY}}))
        command = [program, "--config", config, "--host", "127.0.0.1", "--port", port]
        offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        self.fronts.append(self._server("litellm", command, port, **offline))
        return self.envoy_alone(f"http://127.0.0.1:{port}")

    def _server(self, name: str, command: list[object], port: int, **env: str) -> Child:
        child = self.start(name, command, os.environ | env)
        child.wait_until(Address("127.0.0.1", port).accepts, seconds=180)
        return child

    def _envoy(self, config: Config, upstream: str) -> Self:
        set_replicas(config, config.required_cluster("vllm"), [Upstream.parse(upstream)])
        self.start_envoy(config, Address("127.0.0.1", free_port()))
        self.tls = ssl.create_default_context(cafile=self.state.ca)
        return self

    def processes(self, envoy: bool = True) -> list[psutil.Process]:
        roots = [psutil.Process(child.process.pid) for child in (*self.fronts, *[self.envoy] * envoy)]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def megabytes(self, envoy: bool = True) -> float:
        return _megabytes(self.processes(envoy))

    @contextmanager
    def sampling(self) -> Iterator[list[tuple[float, float]]]:
        """Megabytes without and with Envoy, every few milliseconds."""
        samples: list[tuple[float, float]] = []
        stop, envoy = threading.Event(), psutil.Process(self.envoy.process.pid)

        def sample() -> None:
            for number in count():
                if number % 100 == 0:  # a helper may have started
                    fronts = self.processes(envoy=False)
                ours = _megabytes(fronts)
                samples.append((ours, ours + envoy.memory_info().rss / 1e6))
                if stop.wait(0.002):
                    return

        with ThreadPoolExecutor(1) as pool:
            sampler = pool.submit(sample)
            time.sleep(0.05)
            try:
                yield samples
            finally:
                stop.set()
            sampler.result()

    def reset_peak(self) -> None:
        for process in self.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_megabytes(self) -> float:
        """The kernel's high-water marks added up. They need not coincide, so this errs on the high side."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6


def _megabytes(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6
