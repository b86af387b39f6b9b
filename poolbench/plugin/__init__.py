"""Everything that a plugin's author imports."""

from poolbench.errors import InputError
from poolbench.plugin.architecture import Architecture, Site
from poolbench.plugin.dataset import Data, Dataset, Part, data_home
from poolbench.plugin.geometry import Geometry, WindowRun
from poolbench.plugin.hooks import API_VERSION, hookimpl
from poolbench.plugin.operator import Operator, WindowOperator
from poolbench.plugin.window_pool import WindowPool, at_least_float32

__all__ = [
    "API_VERSION",
    "Architecture",
    "Data",
    "Dataset",
    "Geometry",
    "InputError",
    "Operator",
    "Part",
    "Site",
    "WindowOperator",
    "WindowPool",
    "WindowRun",
    "at_least_float32",
    "data_home",
    "hookimpl",
]
