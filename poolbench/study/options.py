"""How one run is carried out, as opposed to what the recipe asks."""

from dataclasses import dataclass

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
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers = {self.workers}: give at least 1")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying a partial report of what had finished."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report
