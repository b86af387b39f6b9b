"""Everything that a plugin's author imports."""

from poolbench.errors import InputError, suggestion
from poolbench.plugin.architecture import HEAD, Architecture, Site, is_head
from poolbench.plugin.component import Section
from poolbench.plugin.dataset import Data, Dataset, Part, data_home
from poolbench.plugin.geometry import Geometry, WindowRun
from poolbench.plugin.hooks import API_VERSION, hookimpl
from poolbench.plugin.operator import Operator, WindowOperator
from poolbench.plugin.pretrained import Inputs, PretrainedArchitecture, download_failure
from poolbench.plugin.source import Source
from poolbench.plugin.window_pool import WindowPool, at_least_float32

__all__ = [
    "API_VERSION",
    "HEAD",
    "Architecture",
    "Data",
    "Dataset",
    "Geometry",
    "InputError",
    "Inputs",
    "Operator",
    "Part",
    "PretrainedArchitecture",
    "Section",
    "Site",
    "Source",
    "WindowOperator",
    "WindowPool",
    "WindowRun",
    "at_least_float32",
    "data_home",
    "download_failure",
    "hookimpl",
    "is_head",
    "suggestion",
]
