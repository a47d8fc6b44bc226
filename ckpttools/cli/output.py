"""Results go to stdout; progress, notes, warnings and errors go to stderr."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from ckpttools.errors import CkptError
from ckpttools.fixes import as_typed
from ckpttools.wording import counted, format_size

if TYPE_CHECKING:
    from ckpttools.jobs.writing import WriteResult

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOG_INTERVAL_SECONDS = 10
_PATIENCE_SECONDS = 1


def say(text: str, *, err: bool = False) -> None:
    """Print a line. Names come from files, so escape sequences in them are shown, not sent to the terminal."""
    click.echo(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text), err=err)


def print_path(path: Path) -> None:
    """Print a path for a script to use: its own bytes, spelled so that no command takes it for an option."""
    if sys.stdout.isatty():
        say(as_typed(path))
    else:
        click.echo(os.fsencode(as_typed(path)))


def print_json(result: Any) -> None:
    """Print a result as one JSON object, with its `details` as fields of that object."""
    fields = dataclasses.asdict(result) if dataclasses.is_dataclass(result) else result  # type: ignore[arg-type]
    details = fields.pop("details", {})
    click.echo(json.dumps(details | fields, default=str, allow_nan=False))


def print_error(error: CkptError, *, as_json: bool) -> None:
    if as_json:
        print_json({"error": {"code": error.code, "message": error.message, "fix": error.fix, "file": error.path}})
    say(f"Error: {error.message}\n{error.fix}", err=True)


def print_remarks(notes: Iterable[str], warnings: Iterable[str], *, quiet: bool) -> None:
    for note in () if quiet else notes:
        say(note, err=True)
    for warning in warnings:
        say(f"Warning: {warning}", err=True)


def describe(details: dict[str, object]) -> str:
    facts = (f"{name.replace('_', ' ')} {value}" for name, value in details.items() if value not in (None, {}, []))
    return ", ".join(facts)


@contextmanager
def progress_bar(*, enabled: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Show bytes, rate and time left: a live bar on a terminal, a line now and then in a log."""
    if not enabled:
        yield None
        return
    bars: list[Any] = []
    started = last_line = 0.0

    def show(done: int, total: int) -> None:
        nonlocal started, last_line
        now = time.monotonic()
        if not started:  # Planning comes first, and is no part of the rate.
            started = last_line = now
        if sys.stderr.isatty():
            if not bars:
                from tqdm import tqdm

                bars.append(tqdm(total=total, unit="B", unit_scale=True, leave=False, dynamic_ncols=True))
            bars[0].total = total
            bars[0].update(done - bars[0].n)
        elif done and now - last_line >= _LOG_INTERVAL_SECONDS:
            last_line, rate = now, done / (now - started)
            left = f"{(total - done) / rate:.0f} s left"
            say(f"{format_size(done)} of {format_size(total)}, {format_size(rate)}/s, {left}", err=True)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


@contextmanager
def opening_bar(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Show how much of a checkpoint's metadata has been read, once that has taken a second."""
    bars: list[Any] = []
    done, next_line = 0, time.monotonic() + _PATIENCE_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, next_line
        done += amount
        if bars:
            bars[0].update(amount)
        elif time.monotonic() < next_line or done == total:
            return
        elif sys.stderr.isatty():
            from tqdm import tqdm

            units = {"unit": "B", "unit_scale": True} if unit == "B" else {"unit": f" {unit}"}
            bars.append(tqdm(desc="Opening", total=total, initial=done, leave=False, dynamic_ncols=True, **units))
        else:
            next_line = time.monotonic() + _LOG_INTERVAL_SECONDS
            share = f"{format_size(done)} of {format_size(total)}" if unit == "B" else f"{done:,} of {total:,} {unit}"
            say(f"Opening: {share}", err=True)

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_writing_job(job: Callable[..., WriteResult], *, as_json: bool, quiet: bool, **arguments: Any) -> None:
    if arguments.get("distributed") and not is_first_rank():
        job(**arguments)
        return
    started = time.monotonic()
    with progress_bar(enabled=not (as_json or quiet)) as progress:
        result = job(**arguments, progress=progress)
    seconds = time.monotonic() - started
    if not (as_json or quiet):
        facts = dict(result.details)
        sources, weights = facts.pop("sources", [result.source]), facts.pop("weights", None)
        read = [str(source) for source in cast(list[object], sources)]
        if isinstance(weights, list):
            read = [f"{source} (weight {weight:.4g})" for source, weight in zip(read, weights, strict=True)]
        say(f"Read {', '.join(read)}{f': {describe(facts)}' if describe(facts) else ''}.", err=True)
    print_remarks(result.notes, result.warnings, quiet=quiet)
    if as_json:
        print_json(result)
    elif quiet:
        print_path(result.output)
    else:
        contents = f"{counted(result.tensor_count, 'tensor')}{f' in {result.dtype}' if result.dtype else ''}"
        summary = f"{result.output}: {contents}, {format_size(sum(result.files.values()))}"
        say(f"Would write {summary}" if result.dry_run else f"Wrote {summary}, in {seconds:.1f} s")
        print_plan(result.files if result.dry_run else {})


def print_plan(sizes: dict[str, int]) -> None:
    for name, nbytes in sizes.items():
        say(f"  {format_size(nbytes):>9}  {name}")
