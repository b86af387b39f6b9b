"""The keys under which work is stored. A key covers all that decides a result, and nothing else."""

from functools import cache
from pathlib import Path

import torch

from poolbench.datasets.cache import Decoded
from poolbench.datasets.listing import visible_files
from poolbench.files import digest
from poolbench.plugin.component import Component
from poolbench.plugin.registry import Registry
from poolbench.recipe.sections import Setting

_NUMERICS = [
    *("network/*.py", "training/*.py", "fast/**/*.py", "operators/*.py"),
    *(
        "plugin/geometry.py",
        "plugin/operator.py",
        "plugin/window_pool.py",
        "datasets/splits.py",
        "datasets/sampling.py",
    ),
]


@cache
def engine_version() -> str:
    """Taken from the source, so that no change to the engine can be served an older result."""
    package = Path(__file__).parents[1]
    sources = [file.read_bytes() for pattern in _NUMERICS for file in sorted(package.glob(pattern))]
    return digest([sources, torch.__version__.partition("+")[0]])


class StoreKeys:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._components: dict[int, str] = {}

    def component(self, component: Component) -> str:
        """Its parameters, its plugin's source, and the content of any file that a parameter names."""
        if id(component) not in self._components:
            files = {
                name: [digest(file.read_bytes()) for file in visible_files(value)]
                for name, value in component
                if isinstance(value, Path)
            }
            source = self._registry.registration_of(component).origin.source
            self._components[id(component)] = digest([engine_version(), component.entry() | files, source])
        return self._components[id(component)]

    def setting(self, setting: Setting, data: Decoded, but_learning_rate: bool = False) -> str:
        rest = setting.model_dump(mode="json", exclude={"dataset", "architecture"})
        if but_learning_rate:
            del rest["training"]["learning_rate"]
        content = data.grouped_digest(setting.split.group)
        return digest([rest, content, setting.dataset.public, self.component(setting.architecture)])
