"""How a check says what it found."""

import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple, TypeVar

from poolbench.errors import describe_briefly

Subject = TypeVar("Subject")


class Finding(NamedTuple):
    check: str
    status: Literal["pass", "fail", "note"]
    """A note is a limit worth knowing, not a fault."""
    message: str = ""


class CheckFailure(Exception):
    """A small input that shows the fault, and what to change. `explains` names the checks that it makes fail too."""

    def __init__(self, evidence: str, advice: str, explains: Collection[str] = ()) -> None:
        super().__init__(f"{evidence}. {advice}.")
        self.explains = explains


class Limitation(CheckFailure):
    """The plugin is right, but slower than it could be."""


def run_checks(checks: Iterable[Callable[[Subject], None]], subject: Subject) -> list[Finding]:
    """One finding for one cause: a check that stops at a fault which another has reported is left out.

    The first check is that the plugin works at all; if it does not, the rest would only repeat that.
    """
    findings, explained, origins = list[Finding](), set[str](), set[object]()
    for each in checks:
        name = each.__name__.replace("_", "-")
        try:
            each(subject)
            findings.append(Finding(name, "pass"))
        except CheckFailure as fault:
            findings.append(Finding(name, "note" if isinstance(fault, Limitation) else "fail", str(fault)))
            explained.update(fault.explains)
        except Exception as error:
            if (origin := _origin(error)) not in origins:
                origins.add(origin)
                circumstances = "".join(f" {note}" for note in getattr(error, "__notes__", []))
                cause = describe_briefly(error)
                findings.append(Finding(name, "fail", f"It raised{circumstances}: {cause}"))
        if findings[0].status == "fail":
            break
    return [finding for finding in findings if finding.status == "pass" or finding.check not in explained]


def _origin(error: Exception) -> object:
    """The kind of error, and the last line outside torch that it came through."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] != "torch"
    ]
    return type(error), lines[-1]
