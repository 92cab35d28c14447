"""`make bench`: each front end on each body, interleaved, so that drift in the machine hits all alike."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError

import click
from matplotlib.figure import Figure

from bench.bodies import BODIES
from bench.rig import Rig, extract
from bench.wrk import Run, load

ALONE, FLOOR, STOCK, SALTGATE, FASTAPI = "Envoy alone", "no-op, tuned", "no-op, stock", "saltgate", "FastAPI"
COLOURS = {
    ALONE: "#9ca3af",
    FLOOR: "#009e73",
    STOCK: "#56b4e9",
    SALTGATE: "#0072b2",
    FASTAPI: "#e69f00",
    "LiteLLM": "#d55e00",
}
COMMIT_COLOUR = "#cc79a7"


@dataclass(frozen=True)
class Round:
    busy: Run
    single: Run
    """One connection, so that latency holds no queueing."""
    peak_megabytes: float


Results = dict[str, dict[str, list[Round]]]


@click.command()
@click.option("--rounds", default=5)
@click.option("--seconds", default=3)
@click.option("--body", "names", multiple=True, type=click.Choice(list(BODIES)), default=list(BODIES))
@click.option("--litellm", type=click.Path(exists=True, path_type=Path), help="LiteLLM's command, in its own venv.")
@click.option("--plot", type=click.Path(path_type=Path), default="build/speed.svg")
@click.option("--against", metavar="COMMIT", help="Also measure this commit's sidecar, behind its own envoy.yaml.")
@click.option("--pair", is_flag=True, help="Measure only saltgate and the commit of --against.")
def main(
    rounds: int, seconds: int, names: tuple[str, ...], litellm: Path | None, plot: Path, against: str | None, pair: bool
) -> None:
    if pair and (litellm or not against):
        raise click.UsageError("--pair needs --against, and does not go with --litellm.")
    try:
        commit = extract(against) if against else None
    except (CalledProcessError, ValueError) as error:
        raise click.UsageError(f"--against must name a commit of saltgate in this repository: {error}") from None
    results = {name: _measure(name, rounds, seconds, litellm, commit, pair) for name in names}
    click.echo(table(results))
    plot.parent.mkdir(exist_ok=True)
    draw(results).savefig(plot, metadata={"Date": None})


def _measure(
    name: str, rounds: int, seconds: int, litellm: Path | None, commit: Path | None, pair: bool
) -> dict[str, list[Round]]:
    """Each body gets new processes, so that its peak memory holds nothing left from the last."""
    with ExitStack() as stack:

        def new() -> Rig:
            return stack.enter_context(Rig())

        engine = new().instant_engine()
        rigs: dict[str, Rig] = {}
        if not pair:
            rigs |= {ALONE: new().envoy_alone(engine), FLOOR: new().floor(engine), STOCK: new().floor(engine, "stock")}
        rigs[SALTGATE] = new().saltgate(engine)
        if commit:
            rigs[commit.name] = new().commit(engine, commit)
        if not pair:
            rigs[FASTAPI] = new().fastapi(engine)
        if litellm and "token ids" not in name:  # LiteLLM rejects them for this provider
            rigs["LiteLLM"] = new().litellm(engine, litellm)
        for rig in rigs.values():
            load(rig, *BODIES[name], 8, seconds)  # warms up
        fronts: dict[str, list[Round]] = {front: [] for front in rigs}
        for number in range(rounds):
            click.echo(f"{name}: round {number + 1} of {rounds}", err=True)
            for front, rig in random.sample(list(rigs.items()), len(rigs)):
                rig.reset_peak()
                busy = load(rig, *BODIES[name], 8, seconds)
                fronts[front].append(Round(busy, load(rig, *BODIES[name], 1, 1), rig.peak_megabytes()))
        return fronts


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def _ratios(ours: list[Round], theirs: list[Round]) -> list[float]:
    return [a.busy.rate / b.busy.rate for a, b in zip(ours, theirs, strict=True)]


def table(results: Results) -> str:
    """Latency is what a front end adds to Envoy alone, or the whole of it where Envoy alone wasn't measured."""
    kind = "Added" if all(ALONE in fronts for fronts in results.values()) else "Whole"
    lines = [
        f"| Body | Front end | Requests/s | saltgate ÷ this | {kind} p50 ms | {kind} p99 ms | CPU ms each | Peak MB |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, fronts in results.items():
        for row, (front, rounds) in enumerate(fronts.items()):
            latencies = [(each.single.p50, each.single.p99) for each in rounds]
            for number, alone in enumerate(fronts.get(ALONE, ())):
                latencies[number] = (latencies[number][0] - alone.single.p50, latencies[number][1] - alone.single.p99)
            cells = [
                "" if row else name,
                f"**{front}**" if front == SALTGATE else front,
                _spread([each.busy.rate for each in rounds], 0),
                "" if front == SALTGATE else _spread(_ratios(fronts[SALTGATE], rounds), 2),
                "" if front == ALONE else f"{median(p50 for p50, _ in latencies):.2f}",
                "" if front == ALONE else f"{median(p99 for _, p99 in latencies):.1f}",
                f"{median(each.busy.cpu_ms for each in rounds):.2f}",
                f"{max(each.peak_megabytes for each in rounds):.0f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: Results) -> Figure:
    figure = Figure(figsize=(8, 0.8 + 0.55 * len(results)), layout="constrained")
    axes = figure.subplots()
    shown = max(results.values(), key=len)
    for place, front in enumerate(shown):
        rates = {
            row: [each.busy.rate for each in fronts[front]]
            for row, fronts in enumerate(results.values())
            if front in fronts
        }
        middles = [median(each) for each in rates.values()]
        spread = [[abs(end(each) - median(each)) for each in rates.values()] for end in (min, max)]
        rows = [row + 0.1 * (place - (len(shown) - 1) / 2) for row in rates]
        axes.errorbar(middles, rows, xerr=spread, fmt="o", color=COLOURS.get(front, COMMIT_COLOUR), label=front)
    axes.set(xscale="log", xlabel="requests a second (median and range; log scale)")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(shown), columnspacing=0.8, handletextpad=0.1, frameon=False)
    return figure


if __name__ == "__main__":
    main()
