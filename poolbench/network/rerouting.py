"""Puts sites into a model without changing its code.

A pooling module that is called once is simply replaced. Any other pool is a call of a torch function, which is
intercepted while the model runs and handed to its site.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from poolbench.network.recording import Locator, Place, function_name
from poolbench.plugin import Site


@dataclass(frozen=True)
class Route:
    """How a site stands in for a call. Layouts name axes: N images, C channels, H and W a map, L tokens."""

    reads: Place
    """The call whose first argument is pooled. It may be an earlier one, such as the first of two means."""
    returns: Place
    """The call whose result the site gives."""
    layout: str
    output: str
    """The layout of that result."""
    aspect: float = 1
    """The images' height over their width."""
    prefix_tokens: int = 0
    """Class and register tokens before the patches, which are not pooled."""
    has_class_token: bool = False
    class_token: int = 0
    takes_class_token: bool = False
    """The site receives the class token, as a 1×1 map, and not the patches."""

    def as_map(self, x: Tensor) -> Tensor:
        """N×C×H×W. Patch tokens are laid out in reading order."""
        if self.layout != (wanted := "NCL" if "L" in self.layout else "NCHW"):
            x = x.permute(*map(self.layout.index, wanted))
        if "L" not in self.layout:
            return x
        if self.takes_class_token:
            return x[:, :, self.class_token, None, None]
        grid = token_grid(x.shape[2] - self.prefix_tokens, self.aspect)
        return torch.unflatten(x[:, :, self.prefix_tokens :], 2, grid)

    def as_result(self, pooled: Tensor) -> Tensor:
        """What the model expects of the call. Where that has no room for a map, positions become channels."""
        if self.output == "NCHW":
            return pooled
        if self.output == "NHWC":
            return pooled.permute(0, 2, 3, 1)
        return pooled.flatten(1)[tuple(slice(None) if axis in "NC" else None for axis in self.output)]


def token_grid(count: int, aspect: float) -> tuple[int, int]:
    """The rows and columns of `count` patches, in the proportions that are closest to the image's."""
    grids = [(rows, count // rows) for rows in range(1, count + 1) if count % rows == 0]
    return min(grids, key=lambda grid: abs(math.log(grid[0] / grid[1] / aspect)))


class RoutedSite(nn.Module):
    """A site that takes and returns what the call that it stands in for does."""

    def __init__(self, site: Site, route: Route) -> None:
        super().__init__()
        self.site, self.route = site, route

    def forward(self, x: Tensor) -> Tensor:
        return self.route.as_result(self.site(self.route.as_map(x)))


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under every name that the model has for it."""
    for path in [path for path, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(path, new)


class Rerouted(nn.Module):
    """A model that gets its images through `preprocess`, and some of whose calls go to sites.

    `flattens` are reshapes to N×F that have F written into them. They become true flattens, so that they take
    whatever an operator returns.
    """

    def __init__(
        self, model: nn.Module, preprocess: nn.Module, sites: Sequence[RoutedSite], flattens: Collection[Place]
    ) -> None:
        super().__init__()
        self.preprocess, self.model, self.sites = preprocess, model, nn.ModuleList(sites)
        self.routes, self.flattens = tuple(site.route for site in sites), frozenset(flattens)

    def callers(self) -> set[nn.Module]:
        """The modules whose code makes a call that is intercepted."""
        places = [*self.flattens, *(place for route in self.routes for place in (route.reads, route.returns))]
        return {self.model.get_submodule(place.module) for place in places}

    def forward(self, images: Tensor) -> Any:
        images = self.preprocess(images)
        if not (self.routes or self.flattens):
            return self.model(images)
        if torch.compiler.is_dynamo_compiling():  # compiled code has no lines to know its calls by
            return torch.compiler.disable(self._with_interception)(images)
        return self._with_interception(images)

    def _with_interception(self, images: Tensor) -> Any:
        with _Interceptor(self) as interceptor, interceptor.seeing_methods(images):
            return self.model(images)


class _Interceptor(TorchFunctionMode):
    """Lives for one forward pass, and holds all that is counted during it."""

    def __init__(self, rerouted: Rerouted) -> None:
        super().__init__()
        self._sites = {
            route.returns: (site, route) for site, route in zip(rerouted.sites, rerouted.routes, strict=True)
        }
        self._flattens = rerouted.flattens
        self._sources: dict[Place, Any] = {route.reads: None for route in rerouted.routes}
        self._functions = {place.function for place in (*self._sites, *self._sources, *self._flattens)}
        self._locator = Locator(rerouted.model)
        self._is_replacing = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return self._call(function_name(function), args, kwargs, lambda: function(*args, **kwargs))

    @contextmanager
    def seeing_methods(self, images: object) -> Iterator[None]:
        """Under torch.fx a tensor's methods, such as `.mean`, go straight to the tracer, so they are met there."""
        if not isinstance(images, fx.Proxy):
            yield
            return
        create_proxy = images.tracer.create_proxy

        def intercept(kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
            as_written = partial(create_proxy, kind, target, args, kwargs, *more, **options)
            return self._call(target, args, kwargs, as_written) if kind == "call_method" else as_written()

        vars(images.tracer)["create_proxy"] = intercept
        try:
            yield
        finally:
            del vars(images.tracer)["create_proxy"]

    def _call(self, name: str, args: Any, kwargs: Mapping[str, Any], as_written: Callable[[], Any]) -> Any:
        if name not in self._functions or self._is_replacing or not (place := self._locator.place(name)):
            return as_written()
        x = args[0] if args else kwargs["input"]
        if place in self._sources:
            self._sources[place] = x
        if place not in self._sites:
            return x.flatten(1) if place in self._flattens else as_written()
        site, route = self._sites[place]
        self._is_replacing = True
        pooled = site(self._sources[route.reads])
        self._is_replacing = False
        # `max` returns its values together with their positions.
        return _Maxima(pooled, None) if name == "max" else pooled


class _Maxima(NamedTuple):
    values: Tensor
    indices: None
