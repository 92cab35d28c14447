"""Runs an audit with a progress bar on standard error, and prints its result."""

from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from extproc.verify.audit import Audit, Options
from extproc.verify.results import Result, Verdict
from extproc.verify.target import Target

EXIT_CODES = {Verdict.ISOLATED: 0, Verdict.LEAK: 1, Verdict.INCONCLUSIVE: 3}
WORST_FIRST = (Verdict.LEAK, Verdict.SHARED, Verdict.INCONCLUSIVE, Verdict.ISOLATED, Verdict.NOT_TESTED)
_STYLES = {
    Verdict.ISOLATED: "green",
    Verdict.LEAK: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.SHARED: "yellow",
}


def run(url: str, ca: Path | None, model: str | None, timeout: float, options: Options) -> Result:
    console = Console(stderr=True)
    columns: tuple[str | ProgressColumn, ...] = (
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "left",
    )
    # It is redrawn between requests only, so that drawing is never part of a timing.
    with Progress(*columns, console=console, transient=True, auto_refresh=False, speed_estimate_period=600) as progress:
        task = progress.add_task("Verifying", total=0)
        planned = 0

        def announce(requests: int, sentence: str) -> None:
            nonlocal planned
            planned += requests
            if sentence:
                console.print(Text(sentence), soft_wrap=not console.is_terminal)

        def advance() -> None:
            progress.update(task, completed=target.requests, total=max(planned, target.requests), refresh=True)

        with Target(url, ca, model, advance, timeout) as target:
            return Audit(target, options, announce).run()


def as_json(result: Result) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def print_table(result: Result) -> None:
    table = Table(Column("Check", overflow="fold"), "Verdict", Column("Evidence", overflow="fold"), box=None)
    for each in result.untested:
        table.add_row(Text(each.name), Text(Verdict.NOT_TESTED), Text(each.reason))
    # The worst come last, beside the verdict, because a fleet's table is longer than the screen.
    tested = (check for check in (*result.cache, *result.exposure) if check.verdict is not Verdict.NOT_TESTED)
    for check in sorted(tested, key=lambda check: -WORST_FIRST.index(check.verdict)):
        table.add_row(Text(check.name), Text(check.verdict, _STYLES[check.verdict]), Text(check.detail))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    summary = f" ({result.requests} requests in {result.seconds:.0f} s)"
    verdict = (result.verdict, _STYLES[result.verdict])
    console.print(Text.assemble("\nVerdict: ", verdict, caveat(result), summary), soft_wrap=not console.is_terminal)


def caveat(result: Result) -> str:
    """What must be read together with the verdict."""
    assumed = "; and that ".join(result.assumptions)
    if assumed and result.verdict is Verdict.ISOLATED:
        return f", assuming that {assumed}"
    if assumed and result.strict and result.verdict is Verdict.INCONCLUSIVE:
        return f"; --strict does not assume that {assumed}"
    unseen = result.verdict is Verdict.ISOLATED and not result.saltgate_seen
    return ", though nothing shows that saltgate is on the path" if unseen else ""
