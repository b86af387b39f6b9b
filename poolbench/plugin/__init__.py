"""Everything that a plugin's author imports."""

from poolbench.errors import InputError
from poolbench.plugin.architecture import Architecture, Site
from poolbench.plugin.dataset import Data, Dataset, Part, data_home
from poolbench.plugin.geometry import Geometry
from poolbench.plugin.hooks import API_VERSION, hookimpl
from poolbench.plugin.operator import Operator, WindowOperator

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
    "data_home",
    "hookimpl",
]
