"""Shows a run's progress while it trains. All of it goes to stderr."""

from collections.abc import Iterable, Sequence
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Table

from longtail.checkpoint import LoadReport
from longtail.data.inference.infer import Inference
from longtail.data.inference.leakage import Suspect
from longtail.run.results import Evaluation, describe
from longtail.run.state import Verdict
from longtail.urls import redacted
from longtail.wording import printable


def describe_leaks(suspects: Sequence[Suspect]) -> list[str]:
    """Words the possible leaks as a heading and a line for each. No leak gives no lines."""
    heading = "Possible leaks; --ignore any that is not known before the event:"
    return [heading, *(f"  {printable(str(each))}" for each in suspects)] if suspects else []


class Progress:
    """A bar for the current epoch on a terminal, and a line for each validation anywhere."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, quiet=quiet
        )
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("reading the data", total=None, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the bar away, and give the terminal its cursor back."""
        if not self._bar.disable:
            self._bar.stop()

    def say(self, line: str) -> None:
        """Log a line."""
        self._console.print(printable(redacted(line)), soft_wrap=True)

    def columns(self, found: Inference, roles: Iterable[str]) -> None:
        """Show the use of each column and why, the model's roles for them, and likely leaks."""
        table = Table(box=None, pad_edge=False)
        for heading in ("column", "use", "because"):
            table.add_column(heading, overflow="fold")
        for name, feature in found.spec.features.items():
            table.add_row(printable(name), feature.kind, printable(found.reasons[name]))
        for name, use in found.uses.items():
            table.add_row(printable(name), *printable(use).split(": ", 1))
        self._console.print(table)
        for line in (*found.notes, *roles, *describe_leaks(found.suspects)):
            self.say(line)

    def warm_start(self, source: str, report: LoadReport) -> None:
        """Show what a warm start took over, and what it did not."""
        self.say(f"Warm start from {source}")
        skipped = [f"{name}: {reason}" for name, reason in report.skipped.items()]
        for heading, lines in {
            "loaded": report.loaded if report.new or skipped else ["everything"],
            "new": report.new,
            "skipped": skipped,
        }.items():
            for line in lines or ["nothing"]:
                self.say(f"  {heading:<9}{line}")

    def epoch(self, number: int, rows: int, done: int) -> None:
        """Start the bar again, at `done` of `rows`."""
        name = f"epoch {number}"
        self._bar.reset(self._task, total=rows, completed=done, description=name, status="")

    def endless(self) -> None:
        """Show a bar that has no end."""
        self._bar.update(self._task, description="online")

    def step(self, rows: int, loss: float, rate: float) -> None:
        """Move the bar on."""
        self._bar.update(self._task, advance=rows, status=f"loss {loss:.4f}  {rate:,.0f} samples/s")

    def scored(self, step: int, evaluation: Evaluation, skipped: int) -> None:
        """Log the metrics of the latest rows of an online run."""
        rows = "row" if evaluation.rows == 1 else "rows"
        parts = [
            f"step {step:,}, {evaluation.rows:,} new {rows}",
            *describe(evaluation, brief=True),
        ]
        self.say("  ".join(parts) + (f"  ({skipped:,} rows skipped so far)" if skipped else ""))

    def validated(self, epoch: int, step: int, evaluation: Evaluation, verdict: Verdict) -> None:
        """Log a validation and what came of it."""
        parts = [f"epoch {epoch}, step {step:,}", *describe(evaluation, brief=True), verdict.value]
        self.say("  ".join(parts).rstrip())
