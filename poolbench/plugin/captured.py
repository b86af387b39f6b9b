"""Code that was given as a live object, such as a class from a notebook cell, and has no file to be read from.

It is copied as it is at the moment of capture, with the helpers and global values that it uses, into a module of its
own. That module is made in every worker too, so from then on the code is like any plugin's.
"""

import functools
import inspect
import io
import pickle
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from poolbench.errors import InputError, describe
from poolbench.files import digest, file_digest
from poolbench.plugin import local
from poolbench.plugin.loading import libraries, reads
from poolbench.plugin.loading.contents import CachedFunction, Contents, is_own
from poolbench.plugin.loading.source_scan import BUILT_INS

_PREFIX = "poolbench_captured_"


@dataclass
class CapturedCode:
    """`UserCode` whose module has the captured object as its attribute `title`."""

    title: str
    digest: str
    versions: dict[str, str]
    folder: Path
    fingerprints: dict[Path, str | None] = field(default_factory=dict)
    pickled: bytes = field(default=b"", repr=False)

    @property
    def name(self) -> str:
        return _PREFIX + self.digest

    def send_along(self, path: Path) -> None:
        """Files that the code reads stay where they are."""

    def install(self) -> None:
        if self.name in sys.modules:
            return
        root, definitions = pickle.loads(self.pickled)
        module = ModuleType(self.name)
        for number, each in enumerate(definitions):
            if not inspect.isclass(each):
                each.__globals__["__name__"] = self.name
            # Plain pickle can then name it, as it must to send an instance to a worker.
            each.__module__, each.__qualname__ = self.name, f"{each.__name__}_{number}"
            setattr(module, each.__qualname__, each)
        setattr(module, self.title, root)
        sys.modules[self.name] = module
        reads.watch(self.name, [], self.folder)
        local.provide(self, module)


def identify(thing: object, title: str) -> tuple[CapturedCode, Contents]:
    """The code without a copy of it, which is enough if it is to stay in this process."""
    contents = Contents(thing)
    names = contents.modules | contents.imported_later
    versions = libraries.versions({name.partition(".")[0] for name in names if not is_own(name)})
    built_ins = [file_digest(Path(inspect.getfile(sys.modules[name]))) for name in names if _is_built_in(name)]
    later = []
    for name in sorted(contents.imported_later):
        with suppress(InputError):
            if libraries.can_decide_results(top := name.partition(".")[0]) and not libraries.versions([top]):
                later.append(local.load(name)[0].digest)
    known = digest([title, contents.digest, versions, sorted(built_ins), later])
    return CapturedCode(title, known, versions, Path.cwd()), contents


def capture(thing: object, title: str) -> tuple[CapturedCode, Any]:
    """The code, and its copy of `thing`."""
    code, contents = identify(thing, title)
    try:
        with ExitStack() as stack:
            for name in (contents.modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
                if is_own(name):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            _CopyingPickler(file := io.BytesIO()).dump((thing, contents.definitions))
        code.pickled = file.getvalue()
        code.install()
    except Exception as error:
        raise InputError(
            f"{title} cannot be sent to a worker process ({describe(error)}): it refers to something that cannot be"
            " copied, such as an open file or a lock; make that inside a method"
        ) from error
    return code, getattr(sys.modules[code.name], title)


def _is_built_in(name: str) -> bool:
    return name.startswith(BUILT_INS) and name in sys.modules


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class _CopyingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Left to itself, cloudpickle would load a class into the user's original, and cut that off from its globals."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CachedFunction) and is_own(thing.__module__):  # pickle would look it up by its name
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        reduced = super().reducer_override(thing)
        if not (inspect.isclass(thing) and isinstance(reduced, tuple) and len(reduced) > 2):
            return reduced
        make, (*arguments, _tracking_id, extra), (attributes, slots), *rest = reduced
        if not issubclass(thing, Enum):  # pydantic keeps the variables of the function that defined a model
            attributes = {
                name: None if name == "__pydantic_parent_namespace__" else each for name, each in attributes.items()
            }
        return make, (*arguments, None, extra), (attributes, slots), *rest
