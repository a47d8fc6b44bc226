"""A diagnosis, for people: the table of checkpoints, a plot of the loss, and the findings."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from ckpttools.cli.output import say
from ckpttools.cli.plot import plot_run
from ckpttools.wording import counted

if TYPE_CHECKING:
    from ckpttools import Finding, RunReport

_FINDINGS_PER_CHECKPOINT = 4


def print_run(report: RunReport, *, err: bool = False) -> None:
    if report.checkpoints:
        _print_table(report, err)
    if lines := plot_run(report):
        say("\n" + "\n".join(lines), err=err)
    findings: list[Finding] = []
    for checkpoint in report.checkpoints:
        findings += sorted(checkpoint.findings, key=lambda finding: finding.severity)[:_FINDINGS_PER_CHECKPOINT]
    unshown = sum(len(checkpoint.findings) for checkpoint in report.checkpoints) - len(findings)
    # A loss that went wrong is the same finding for each save after it.
    findings = [*{(finding.message, finding.fix): finding for finding in findings}.values(), *report.findings]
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
