"""How a check says what it found."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

from poolbench.errors import describe

Subject = TypeVar("Subject")


class Finding(NamedTuple):
    check: str
    status: Literal["pass", "fail", "note"]
    """A note is a limit worth knowing, not a fault."""
    message: str = ""


class CheckFailure(Exception):
    """A small input that shows the fault, and what to change."""

    def __init__(self, evidence: str, advice: str) -> None:
        super().__init__(f"{evidence}. {advice}.")


class Limitation(CheckFailure):
    """The plugin is right, but slower than it could be."""


def run_checks(checks: Iterable[Callable[[Subject], None]], subject: Subject) -> list[Finding]:
    """The first check is that the plugin works at all; if it does not, the rest would only repeat that."""
    findings: list[Finding] = []
    for each in checks:
        name = each.__name__.replace("_", "-")
        try:
            each(subject)
            findings.append(Finding(name, "pass"))
        except CheckFailure as fault:
            findings.append(Finding(name, "note" if isinstance(fault, Limitation) else "fail", str(fault)))
        except Exception as error:
            circumstances = "".join(f" {note}" for note in getattr(error, "__notes__", []))
            cause = describe(error).partition("\n")[0]
            findings.append(Finding(name, "fail", f"It raised{circumstances}: {cause}"))
        if findings[0].status == "fail":
            break
    return findings
