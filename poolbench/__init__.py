"""Find out whether a CNN pooling operator really beats max, avg, T-Max-Avg and Avg-TopK."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from poolbench.errors import InputError

if TYPE_CHECKING:
    from poolbench.fast.create import create_operator
    from poolbench.inference.loading import load_model
    from poolbench.results.report import Report, load_report
    from poolbench.study.run import run

__all__ = ["InputError", "Report", "create_operator", "load_model", "load_report", "run"]

# Imported on first use, so that `--help` and `compare` do not wait for torch.
_HOMES = {
    "Report": "results.report",
    "create_operator": "fast.create",
    "load_model": "inference.loading",
    "load_report": "results.report",
    "run": "study.run",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("poolbench")
    if name not in _HOMES:
        raise AttributeError(f"module 'poolbench' has no attribute {name!r}")
    return getattr(import_module(f"poolbench.{_HOMES[name]}"), name)
