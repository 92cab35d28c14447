"""The audit as one HTML page that needs no other file."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure

from extproc.verify import judge
from extproc.verify.results import Check, Result, Timings, Untested, Verdict
from extproc.verify.terminal import WORST_FIRST, caveat, place

_FINDINGS = (Verdict.LEAK, Verdict.SHARED, Verdict.INCONCLUSIVE)
_MOST_PLOTS = 4
_ARMS = (
    ("never", "never sent", "#6b7280"),
    ("other", "other tenant's prompt", "#d55e00"),
    ("own", "own prompt", "#0072b2"),
)


def plot(panels: Mapping[str, Timings]) -> Figure:
    """One panel for each timing, with a dot for each request."""
    figure = Figure(figsize=(8, 0.5 + 1.5 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, timings) in zip(all_axes, panels.items(), strict=True):
        for row, (arm, _, colour) in enumerate(_ARMS):
            times = getattr(timings, arm)
            heights = [row - 0.25 + 0.5 * index / len(times) for index in range(len(times))]
            axes.scatter(times, heights, s=16, color=colour, alpha=0.75, linewidths=0)
        axes.set_yticks(range(len(_ARMS)), [label for _, label, _ in _ARMS])
        axes.set_ylim(-0.6, len(_ARMS) - 0.4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[-1].set_xlim(left=0)
    all_axes[-1].set_xlabel("time to first token (ms)")
    return figure


def render(result: Result) -> str:
    worst_first = sorted((*result.cache, *result.exposure), key=lambda check: WORST_FIRST.index(check.verdict))
    timed = {_title(row): row.timings for row in worst_first if row.timings and row.timings.alpha}
    by_place = defaultdict(list)
    for row in result.cache:
        by_place[place(row)].append(row)
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return str(
        jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
            result=result,
            caveat=caveat(result),
            started=datetime.fromisoformat(result.started),
            tested=_subjects(result.cache),
            tally=Counter(check.verdict for check in worst_first),
            findings=[check for check in worst_first if check.verdict in _FINDINGS],
            untested=_by_name(result),
            timed=len(timed),
            plotted=_MOST_PLOTS,
            svg=_svg(dict(list(timed.items())[:_MOST_PLOTS])) if timed else "",
            judge=judge,
            place=place,
            by_place=by_place,
        )
    )


def _title(row: Check) -> str:
    return f"{row.name}: {row.verdict}\n{place(row)}".strip()


def _subjects(checks: Iterable[Check]) -> list[str]:
    """What some row decided about. A row's name opens with its subject."""
    decided = (check for check in checks if check.verdict not in (Verdict.NOT_TESTED, Verdict.INCONCLUSIVE))
    names = dict.fromkeys(check.name.split(", ")[0] for check in decided)
    return [name for name in names if not name.startswith("all text rows")]


def _by_name(result: Result) -> dict[str, str]:
    """The replicas of a fleet repeat each other, so each name stands once, with its first reason."""
    first: dict[str, Untested] = {}
    for untested in result.untested:
        where = f" ({untested.model})" if untested.model and len(result.models) > 1 else ""
        first.setdefault(untested.name + where, untested)
    return {name: untested.reason for name, untested in first.items()}


def _svg(panels: Mapping[str, Timings]) -> str:
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot(panels).savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "".join(svg.getvalue().partition("<svg")[1:])
