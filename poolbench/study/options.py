"""How one run is carried out, as opposed to what the recipe asks."""

import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from poolbench.errors import InputError
from poolbench.results.report import Report


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    workers: int | None = None
    scheduler: str | None = None
    fail_fast: bool = False
    dry_run: bool = False
    plain: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None and not (isinstance(self.workers, Integral) and self.workers >= 1):
            raise InputError(f"workers = {self.workers!r}: give at least 1, as a whole number")
        if not isinstance(self.scheduler, str | None):
            raise InputError(f"scheduler is a {type(self.scheduler).__name__}: give its address, as text")


def as_path(given: object, name: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{name} is a {type(given).__name__}: give a path")
    return Path(given)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying a partial report of what had finished."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report
