"""The errors that reach a user as a message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Unusable input. Each argument is one problem: what is wrong, where, and what to do."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class CaptureError(Exception):
    """A training step could not be captured as a CUDA graph. Its process is not used again."""


class StorageError(OSError):
    """A result could not be written."""


class Problems:
    """Gathers problems, so that one run reports them all."""

    def __init__(self) -> None:
        self.found: dict[str, None] = {}

    def add(self, where: str, problem: str) -> None:
        self.found[f"{where}: {problem}" if where else problem] = None

    @contextmanager
    def at(self, where: str) -> Iterator[None]:
        """Record an `InputError` raised in the block, and go on after it."""
        try:
            yield
        except InputError as error:
            for problem in error.args:
                self.add(where, problem)

    def stop_if_any(self) -> None:
        if self.found:
            raise InputError(*self.found)


def suggestion(word: str, known: Iterable[str]) -> str:
    """What to write in place of an unknown word."""
    choices = sorted(known)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices) or 'nothing'}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def describe_briefly(error: BaseException) -> str:
    """For a clause of a message: torch's errors often go on for many lines."""
    return describe(error).partition("\n")[0]
