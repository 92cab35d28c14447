"""Runs an audit with a progress bar on standard error, and prints its result."""

from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from extproc.audit.verify.audit import Audit, Options
from extproc.audit.verify.results import Result, Verdict
from extproc.audit.verify.target import Target

EXIT_CODES = {Verdict.ISOLATED: 0, Verdict.LEAK: 1, Verdict.INCONCLUSIVE: 3}
_STYLES = {Verdict.ISOLATED: "green", Verdict.LEAK: "bold red", Verdict.INCONCLUSIVE: "yellow"}


def run(url: str, ca: Path | None, model: str | None, options: Options) -> Result:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    # It is redrawn between requests only, so that drawing is never part of a timing.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("Verifying", total=0)
        planned = 0

        def announce(requests: int, sentence: str) -> None:
            nonlocal planned
            planned += requests
            console.print(Text(sentence), soft_wrap=True)

        def advance() -> None:
            progress.update(task, completed=target.requests, total=max(planned, target.requests), refresh=True)

        with Target(url, ca, model, advance) as target:
            return Audit(target, options, announce).run()


def as_json(result: Result) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def print_table(result: Result) -> None:
    table = Table("Check", "Verdict", "Evidence", box=None)
    for check in (*result.cache, *result.exposure):
        table.add_row(Text(check.name), Text(check.verdict, _STYLES.get(check.verdict, "")), Text(check.detail))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    summary = f" ({result.requests} requests in {result.seconds:.0f} s)"
    console.print(Text.assemble("\nVerdict: ", (result.verdict, _STYLES[result.verdict]), summary))
