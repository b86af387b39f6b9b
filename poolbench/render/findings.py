"""What `check` prints."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from poolbench.render.blocks import counted, printable

_PRAISE = {"compiles": "compiles", "no-host-sync": "no host sync", "stacks": "trains in cohorts"}
_STYLES = {"ok": "green", "FAIL": "bold red", "skip": "dim"}


def show_findings(subjects: Iterable[tuple[str, Sequence[tuple[str, str, str]]]]) -> bool:
    """Print each subject's findings (check, status, message) as they come, and return whether none failed."""
    console, words = Console(highlight=False), []
    for title, findings in subjects:
        passed = [check for check, status, _ in findings if status == "pass"]
        words.append("FAIL" if any(status == "fail" for _, status, _ in findings) else "ok" if passed else "skip")
        facts = [f"{counted(len(passed), 'check')} passed", *(_PRAISE[check] for check in _PRAISE if check in passed)]
        detail = f"  {', '.join(facts)}" if passed else ""
        console.print(
            Text.assemble((words[-1].ljust(5), _STYLES[words[-1]]), (printable(title), "bold"), (detail, "dim"))
        )
        for check, status, message in (each for each in findings if each[1] != "pass"):
            heading = (f"{check}: ", "red") if status == "fail" else (f"note, {check}: " if passed else "", "yellow")
            console.print(Padding(Text.assemble(heading, printable(message)), (0, 0, 0, 5), expand=False))
    console.print(f"{words.count('ok')} conform, {words.count('FAIL')} do not, {words.count('skip')} not checked.")
    return "FAIL" not in words
