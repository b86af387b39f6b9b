"""The hooks that a plugin implements."""

from collections.abc import Sequence

import pluggy

from poolbench.plugin.architecture import Architecture
from poolbench.plugin.dataset import Dataset
from poolbench.plugin.operator import Operator

API_VERSION = 1
"""A plugin states the version it was written for as `POOLBENCH_API = 1`. One that states none is taken to mean 1."""

hookspec = pluggy.HookspecMarker("poolbench")
hookimpl = pluggy.HookimplMarker("poolbench")


@hookspec
def poolbench_operators() -> Sequence[type[Operator]]:
    """The plugin's pooling operators."""
    raise NotImplementedError


@hookspec
def poolbench_architectures() -> Sequence[type[Architecture]]:
    """The plugin's architectures."""
    raise NotImplementedError


@hookspec
def poolbench_datasets() -> Sequence[type[Dataset]]:
    """The plugin's datasets."""
    raise NotImplementedError
