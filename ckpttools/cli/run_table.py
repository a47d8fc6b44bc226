"""A diagnosis, for people: the table of checkpoints, a plot of the loss, and the findings."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ckpttools.cli.output import say
from ckpttools.wording import counted

if TYPE_CHECKING:
    from ckpttools import Finding, RunReport

_PLOT_COLUMNS = 60
_PLOT_ROWS = 7
_FINDINGS_PER_CHECKPOINT = 4


def print_run(report: RunReport, *, err: bool = False) -> None:
    if report.checkpoints:
        _print_table(report, err)
    if lines := plot_losses(report.losses):
        say("\n" + "\n".join(lines), err=err)
    findings: list[Finding] = []
    for checkpoint in report.checkpoints:
        findings += sorted(checkpoint.findings, key=lambda finding: finding.severity)[:_FINDINGS_PER_CHECKPOINT]
    unshown = sum(len(checkpoint.findings) for checkpoint in report.checkpoints) - len(findings)
    findings += report.findings
    if findings and report.checkpoints:
        say("", err=err)
    for finding, following in zip(findings, [*findings[1:], None], strict=False):
        say(f"{finding.severity.capitalize()}: {finding.message}", err=err)
        if following is None or following.fix != finding.fix:
            say(f"  {finding.fix}", err=err)
    if unshown:
        say(f"{counted(unshown, 'more finding')} not shown; `--json` lists all.", err=err)
    if report.last_good is not None:
        say(f"\nLast good step: {report.last_good.step} ({report.last_good.path})", err=err)
    elif report.checkpoints:
        say("\nNo checkpoint is good.", err=err)
    elif not findings:
        say(f"No damage found in {report.path}.", err=err)


def _print_table(report: RunReport, err: bool) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title in ("step", "loss", "loss scale"):
        table.add_column(title, justify="right")
    table.add_column("verdict")
    table.add_column("reason")
    for row in report.checkpoints:
        numbers = (
            "-" if value is None else f"{value:.{digits}g}" for value, digits in ((row.loss, 3), (row.loss_scale, 6))
        )
        verdict = Text(row.status, "green" if row.status == "good" else "bold red")
        table.add_row(str(row.step), *numbers, verdict, Text(row.reason))
    console = Console(file=sys.stderr if err else sys.stdout, highlight=False, width=200)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), err=err)


def plot_losses(losses: Sequence[tuple[int, float | None]]) -> list[str]:
    """Draw the curve. Each column shows the highest loss of its steps, so that no spike hides; `x` marks NaN."""
    finite = [loss for _, loss in losses if loss is not None]
    if len(losses) < 3 or not finite:
        return []
    low, high, columns = min(finite), max(finite), min(_PLOT_COLUMNS, len(losses))
    rows = [[" "] * columns for _ in range(_PLOT_ROWS)]
    for column in range(columns):
        entries = losses[column * len(losses) // columns : (column + 1) * len(losses) // columns]
        if values := [loss for _, loss in entries if loss is not None]:
            rows[round((high / 2 - max(values) / 2) / (high / 2 - low / 2 or 1) * (_PLOT_ROWS - 1))][column] = "*"
        else:
            rows[0][column] = "x"
    labels = [f"{high:.3g}", *[""] * (_PLOT_ROWS - 2), f"{low:.3g}"]
    lines = [f"{label:>8} |{''.join(row)}".rstrip() for label, row in zip(labels, rows, strict=True)]
    legend = ", x is NaN" if len(finite) < len(losses) else ""
    return [*lines, f"{'':>8} +{'-' * columns}", f"{'':>10}loss, steps {losses[0][0]} to {losses[-1][0]}{legend}"]
