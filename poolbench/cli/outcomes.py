"""How a command ends: 0 fine, 1 something failed, 2 unusable input."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec

import typer

from poolbench.errors import InputError, StorageError
from poolbench.render.blocks import printable

Arguments = ParamSpec("Arguments")

FAILED, UNUSABLE, INTERRUPTED = 1, 2, 130
_MOST_PROBLEMS = 50


def explaining(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def explained(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (InputError, StorageError) as error:
            for problem in error.args[:_MOST_PROBLEMS]:
                print(f"error: {printable(problem)}", file=sys.stderr)
            if (rest := len(error.args) - _MOST_PROBLEMS) > 0:
                print(f"… and {rest:,} more", file=sys.stderr)
            raise typer.Exit(UNUSABLE if isinstance(error, InputError) else FAILED) from None

    return explained


def fail_unless(fine: bool) -> None:
    if not fine:
        raise typer.Exit(FAILED)
