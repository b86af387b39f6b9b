"""Progress and messages on standard error: a bar on a terminal, plain lines anywhere else."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from poolbench.render import terminal
from poolbench.render.blocks import Block, counted, printable
from poolbench.results.report import Comparison

_LINE_SECONDS = 15
_MOST_NAMED = 4


class Progress:
    """Time remaining follows from the work done, not the trials done, which finish a cohort at a time."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False)
        columns = bars.BarColumn(), bars.TextColumn("{task.description}")
        self._bar = bars.Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("starting", total=1)
        self._lock = threading.Lock()
        self._running: dict[str, float] = {}
        self._trials = self._finished = 0
        self._work = self._done = self._skipped = self._started = self._shown = 0.0

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message)), soft_wrap=True)

    def show(self, blocks: Iterable[Block]) -> None:
        terminal.show(blocks, self._console)

    @contextmanager
    def showing(self, trials: int, stored: int, work: float, device: str) -> Iterator[None]:
        self._trials, self._work = trials, work
        self._finished, self._done, self._skipped = 0, 0.0, 0.0
        self._started = self._shown = time.monotonic()
        if not trials:
            self.say(f"Nothing to train: {counted(stored, 'trial')} in the store")
            yield
            return
        self.say(
            f"Training {counted(trials, 'trial')} on {device}" + (f"; {stored} more in the store" if stored else "")
        )
        if self._console.is_terminal:
            with self._bar:
                yield
        else:
            yield
        self.say(f"Trained {counted(self._finished, 'trial')} in {_clock(time.monotonic() - self._started)}")

    @contextmanager
    def counting(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """For work other than training. Yields a function that takes the number of further items done."""
        columns = bars.TextColumn(title), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
        is_hidden = not self._console.is_terminal
        bar = bars.Progress(*columns, console=self._console, transient=True, refresh_per_second=2, disable=is_hidden)
        task, done, shown = bar.add_task(title, total=total), 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, shown
            bar.update(task, completed=(done := min(done + count, total)))
            if is_hidden and time.monotonic() - shown >= _LINE_SECONDS:
                shown = time.monotonic()
                self.say(f"{title}: {done:,}/{total:,} {unit}")

        with nullcontext() if is_hidden else bar:
            yield advance

    def advance(self, cohort: str, work: float) -> None:
        with self._lock:
            if cohort not in self._running:  # what a checkpoint brought says nothing about speed
                self._skipped += work
            self._running[cohort] = work
            self._show()

    def finish(self, cohort: str, work: float, trials: int) -> None:
        with self._lock:
            self._running.pop(cohort, None)
            self._done, self._finished = self._done + work, self._finished + trials
            self._show()

    def _show(self) -> None:
        now, done = time.monotonic(), self._done + sum(self._running.values())
        status = f"{done / self._work:4.0%}  {self._finished}/{self._trials} trials"
        if (earned := done - self._skipped) > 0:
            status += f"  about {_clock((now - self._started) * max(self._work - done, 0) / earned)} left"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done / self._work, description=status)
        elif now - self._shown >= max(_LINE_SECONDS, (now - self._started) / 20) and self._finished < self._trials:
            self._shown = now
            self.say(status)


def round_summary(seeds: int, comparisons: Sequence[Comparison], still_open: Sequence[Comparison]) -> str:
    """What a look has decided, and what is worth more seeds."""
    decided = [pair for pair in comparisons if pair.verdict in ("better", "worse", "equivalent")]
    text = f"After {counted(seeds, 'seed')}: {len(decided)} of {counted(len(comparisons), 'comparison')} decided"
    findings = [f"{pair.candidate} vs {pair.baseline}: {pair.verdict}" for pair in decided]
    if len(decided) > _MOST_NAMED or len({pair.setting for pair in comparisons}) > 1:
        findings = [f"{count} {verdict}" for verdict, count in Counter(pair.verdict for pair in decided).items()]
    if findings:
        text += f" ({', '.join(findings)})"
    if short_of_data := sum(pair.needs_test_data for pair in comparisons):
        text += f"; {short_of_data} would need more test data"
    names = list(dict.fromkeys(f"{pair.candidate} vs {pair.baseline}" for pair in still_open))
    if still_open:
        text += f"; {len(still_open)} open: {', '.join(names[:_MOST_NAMED])}" + ", …" * (len(names) > _MOST_NAMED)
    return text


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
