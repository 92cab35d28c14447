"""A new user's time to the first token on a public prompt, and on one that is listed for their tenant.

`make test-vllm` runs this on its two real servers.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

ROUNDS = 15
_COLOURS = ("#999999", "#e69f00", "#0072b2", "#009e73")


def measure(ways: Mapping[str, Callable[[str], object]]) -> dict[str, list[float]]:
    """Each way asks for one token as the user that it is given. They take turns, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, ask in ways.items():
            started = time.perf_counter()
            ask(secrets.token_hex(8))
            times[name].append((time.perf_counter() - started) * 1000)
    return {name: values[1:] for name, values in times.items()}


def summary(times: Mapping[str, list[float]]) -> str:
    """A line for each way, with its median beside that of the first."""
    first = median(next(iter(times.values())))
    return "\n".join(
        f"  {name}: {median(values):,.0f} ms, {median(values) / first:.2f} times the first"
        for name, values in times.items()
    )


def draw(times: Mapping[str, list[float]], tokens: int, path: Path) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    for row, (values, colour) in enumerate(zip(times.values(), _COLOURS, strict=True)):
        axes.barh(row, median(values), 0.6, color=colour)
        axes.plot(values, [row] * len(values), "|", color="black", alpha=0.5)
        axes.annotate(f"{median(values):,.0f} ms", (max(values), row), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(times)), list(times))
    axes.set_title(f"A new user's first token, on a listed prompt of {tokens:,} tokens", fontsize=11)
    axes.set_xlabel("milliseconds on vLLM 0.32 with two CPU cores (median, and each request)")
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
