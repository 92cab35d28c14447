"""Runs an audit with a progress bar on standard error, and prints its result."""

import signal
from pathlib import Path

import msgspec
from rich.console import Console
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from extproc.verify.audit import Audit
from extproc.verify.options import Options
from extproc.verify.results import Check, Result, Verdict
from extproc.verify.target import Target

EXIT_CODES = {Verdict.ISOLATED: 0, Verdict.LEAK: 1, Verdict.INCONCLUSIVE: 3}
WORST_FIRST = (Verdict.LEAK, Verdict.SHARED, Verdict.INCONCLUSIVE, Verdict.ISOLATED, Verdict.NOT_TESTED)
_STYLES = {
    Verdict.ISOLATED: "green",
    Verdict.LEAK: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.SHARED: "yellow",
}


def run(url: str, ca: Path | None, timeout: float, options: Options) -> Result:
    console = Console(stderr=True)
    progress = Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    task = progress.add_task("Verifying", total=None)

    def announce(requests: int) -> None:
        progress.update(task, total=requests)
        plan = (
            f"This takes about {requests} requests, one at a time on each replica, and more if the clock leaves doubt."
        )
        console.print(Text(plan), soft_wrap=not console.is_terminal)

    def draw() -> Progress:
        progress.update(task, completed=target.requests)
        return progress

    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as when a job's time is up
    try:
        with (
            Target(url, ca, timeout) as target,
            Live(console=console, get_renderable=draw, transient=True, refresh_per_second=1),
        ):
            return Audit(target, options, announce).run()
    finally:
        signal.signal(signal.SIGTERM, on_term)


def as_json(result: Result) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def print_table(result: Result) -> None:
    table = Table(Column("Check", overflow="fold"), "Verdict", Column("Evidence", overflow="fold"), box=None)
    is_fleet = len(result.models) > 1 or len(result.replicas) > 1
    for name, reason in dict.fromkeys((untested.name, untested.reason) for untested in result.untested):
        table.add_row(Text(name), Text(Verdict.NOT_TESTED), Text(reason))
    # The worst come last, beside the verdict, because a fleet's table is longer than the screen.
    tested = (check for check in (*result.cache, *result.exposure) if check.verdict is not Verdict.NOT_TESTED)
    for check in sorted(tested, key=lambda check: -WORST_FIRST.index(check.verdict)):
        label = Text.assemble(check.name, (f" ({place(check)})" if is_fleet and place(check) else "", "dim"))
        table.add_row(label, Text(check.verdict, _STYLES[check.verdict]), Text(check.detail))
    console = Console()
    if not console.is_terminal:
        console.width = 240
    console.print(table)
    verdict, run = (result.verdict, _STYLES[result.verdict]), f"({result.requests} requests in {result.seconds:.0f} s)"
    paragraph = Text.assemble("\nVerdict: ", verdict, " ".join([f"{caveat(result)}.", *result.gaps, run]))
    console.print(paragraph, soft_wrap=not console.is_terminal)


def place(check: Check) -> str:
    return " on ".join(filter(None, (check.model, check.replica)))


def caveat(result: Result) -> str:
    """The rest of the verdict's sentence."""
    assumed = "; and that ".join(result.assumptions)
    if assumed and result.strict and result.verdict is Verdict.INCONCLUSIVE:
        return f", since only --no-strict assumes that {assumed}"
    if result.verdict is not Verdict.ISOLATED:
        return ""
    unseen = "" if result.saltgate_seen else ", though nothing shows that saltgate is on the path"
    return (f", assuming that {assumed}" if assumed else "") + unseen
