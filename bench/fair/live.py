"""A quiet tenant beside a noisy one on a real vLLM for the CPU, behind the gateway. It draws build/fair.svg."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench import real_vllm
from bench.fair.tenants import Load, Outcome, Tenant, beside, random_prompt
from bench.rig import KEY, OTHER_KEY, Rig
from extproc.local.gateway import PYTHON

BATCH = Load(requests=16, prompt_tokens=1000, max_tokens=1)
LOADS = {
    "one very long prompt": Load(requests=1, prompt_tokens=6000, max_tokens=1),
    "generations in every slot": Load(requests=16, prompt_tokens=20, max_tokens=80),
    "generations in every block": Load(requests=5, prompt_tokens=1950, max_tokens=90),
}
RATES = (0.5, 0.2)
"""Hand-set limits for the batch, in requests a second: near what two cores can serve, and half of that."""
STOCK, PLUGIN = "Stock vLLM", "With the plugin"


@contextmanager
def tenants(engine: str, *noisy_flags: object) -> Iterator[tuple[Tenant, Tenant]]:
    """The quiet tenant and the noisy one, at a new gateway. The flags are those of `saltgate tenants set`."""
    with Rig() as rig:
        if noisy_flags:
            command = [*PYTHON, "-m", "extproc", "tenants", "set", "globex", "--tenants", rig.state.tenants]
            subprocess.run([*map(str, [*command, *noisy_flags])], check=True, capture_output=True)
        rig.saltgate(engine)
        yield Tenant(rig.url, rig.tls, KEY), Tenant(rig.url, rig.tls, OTHER_KEY)


def report(setup: str, case: str, outcome: Outcome) -> Outcome:
    times = outcome.quiet_seconds
    cells = f"{len(times)} | {median(times):.2f} s | {max(times):.2f} s | {outcome.noisy_seconds:.1f} s"
    print(f"| {setup} | {case} | {cells} |", flush=True)
    return outcome


async def measure(setup: str, engine: str, notes: list[str]) -> dict[str, Outcome]:
    """The outcomes of the batch. Figures that don't fit the table go to `notes`."""
    with tenants(engine) as (quiet, noisy):
        await noisy.send(Load(requests=2, prompt_tokens=300, max_tokens=4))  # warms up
        alone = [await quiet.first_token_seconds() for _ in range(11)][1:]
        report(setup, "nobody", Outcome(alone, 0))
        await quiet.complete(document := random_prompt(1536))
        batches = {setup: report(setup, "a batch", await beside(quiet, noisy, BATCH))}
        cached = (await quiet.complete([*document, 7]))["prompt_tokens_details"]["cached_tokens"]
        notes.append(f"{setup}: after the batch, {cached:,} of the quiet tenant's {len(document):,} tokens are cached.")
        for case, load in LOADS.items():
            report(setup, case, await beside(quiet, noisy, load))
    with tenants(engine, "--weight", 3) as (light, heavy):
        notes.append(f"{setup}: at weights 3 and 1, tokens are {await token_ratio(heavy, light):.2f} to 1.")
    for rate in RATES if setup == STOCK else ():
        with tenants(engine, "--rate", rate) as (quiet, noisy):
            name = f"A limit of {rate} requests a second"
            batches[name] = report(name, "a batch", await beside(quiet, noisy, BATCH))
    return batches


async def token_ratio(heavy: Tenant, light: Tenant) -> float:
    """Each keeps six requests in the engine. It counts the 80 that end after the first 8."""
    ended: list[Tenant] = []

    async def keep_sending(tenant: Tenant) -> None:
        while len(ended) < 88:
            await tenant.complete(random_prompt(128))
            ended.append(tenant)

    await asyncio.gather(*(keep_sending(tenant) for tenant in [heavy, light] * 6))
    return ended[8:88].count(heavy) / ended[8:88].count(light)


def draw(batches: dict[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    colours = [{STOCK: "#999999", PLUGIN: "#0072b2"}.get(name, "#e69f00") for name in batches]
    for axes, title, seconds in [
        (left, "A quiet tenant's slowest first token", [max(each.quiet_seconds) for each in batches.values()]),
        (right, "Another tenant's whole batch", [each.noisy_seconds for each in batches.values()]),
    ]:
        axes.bar_label(axes.barh(list(batches), seconds, 0.6, color=colours), fmt="%.1f s", padding=4)
        axes.set_title(title, fontsize=11)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    left.invert_yaxis()
    figure.supxlabel("seconds on vLLM 0.32 with two CPU cores", fontsize=10)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    os.environ["VLLM_API_KEY"] = "the-engine-key"
    batches: dict[str, Outcome] = {}
    notes: list[str] = []
    print("| Set-up | Beside | Quiet requests | Median | Worst | The noisy tenant's time |\n|---|---|--:|--:|--:|--:|")
    for setup in (STOCK, PLUGIN):
        with tempfile.TemporaryDirectory(prefix="saltgate-bench-") as name:
            arguments = [real_vllm.MODEL, *real_vllm.FLAGS, *real_vllm.SMALL_ENGINE]
            variables = {}
            if setup == PLUGIN:
                arguments += ["--middleware", "saltgate_vllm.Guard"]
                variables = real_vllm.with_plugin(Path(name))
            with real_vllm.serving(Path(name), arguments, variables) as engine:
                batches |= asyncio.run(measure(setup, engine, notes))
    print("", *notes, sep="\n")
    draw(batches, real_vllm.ROOT / "build/fair.svg")


if __name__ == "__main__":
    main()
