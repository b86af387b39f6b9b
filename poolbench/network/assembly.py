"""Builds one trial's network: the architecture, with operators in its sites and every lazy layer sized."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from poolbench.datasets.cache import Decoded
from poolbench.errors import InputError, describe
from poolbench.fast.kernels.formulas import random_state
from poolbench.network.random_streams import OwnStream, borrowed, seed_everything, stream
from poolbench.network.sites import swapped_sites
from poolbench.operators.identity import Identity
from poolbench.operators.rank_pool import RankPool
from poolbench.operators.standard import Avg, Max
from poolbench.plugin import Architecture, Geometry, Operator, Site
from poolbench.plugin.architecture import HEAD
from poolbench.plugin.window_pool import WindowPool
from poolbench.recipe.sections import Pool, Setting

_DEFAULTS: dict[str, Operator] = {"max": Max(), "avg": Avg(), "identity": Identity()}


class OperatorError(RuntimeError):
    """The operator's own code failed. That fails its trials; it does not make the recipe unusable."""


class OperatorRefusal(InputError):
    """The operator does not accept its site."""


@dataclass(frozen=True)
class NetworkSpec:
    """All that decides a network, but for the seed."""

    architecture: Architecture
    pool: Pool
    operator: Operator
    shape: tuple[int, int, int]
    """C×H×W."""
    classes: int

    @classmethod
    def of(cls, setting: Setting, operator: Operator, data: Decoded) -> "NetworkSpec":
        (height, width, channels), size = data.shape, setting.architecture.input_size
        shape = (channels, size or height, size or width)
        return cls(setting.architecture, setting.pool, operator, shape, len(data.classes))

    @property
    def outputs(self) -> int:
        if self.architecture.output == "sigmoid" and self.classes != 2:
            raise InputError(f"output: sigmoid needs 2 classes, and the dataset has {self.classes}: use softmax")
        return 1 if self.architecture.output != "softmax" and self.classes == 2 else self.classes


@dataclass(frozen=True)
class SwappedSite:
    """A site that holds the operator under test."""

    site: str
    geometry: Geometry
    before: tuple[int, int, int]
    after: tuple[int, ...]


@dataclass
class Network:
    model: nn.Module
    swaps: list[SwappedSite] = field(default_factory=list)

    def sites(self) -> dict[str, Site]:
        return {module.name: module for module in self.model.modules() if isinstance(module, Site)}

    def operator_at(self, site: str) -> nn.Module:
        module = self.sites()[site].operator
        return module.module if isinstance(module, OwnStream) else module

    def without_kernels(self) -> list[SwappedSite]:
        """The swaps whose operator runs as its own code."""

        def has_kernel(module: nn.Module, shape: tuple[int, ...]) -> bool:
            return isinstance(module, WindowPool) and bool(module.job(torch.empty(1, *shape), None))

        modules = ((swap, self.sites()[swap.site].operator) for swap in self.swaps if swap.after != swap.before)
        return [swap for swap, each in modules if not (isinstance(each, RankPool) or has_kernel(each, swap.before))]

    def parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The trainable weights of the architecture's layers, and those of the operators."""
        own = {id(weight) for site in self.sites().values() for weight in site.parameters()}
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        return [w for w in trainable if id(w) not in own], [w for w in trainable if id(w) in own]

    def reseed(self, *names: object) -> None:
        for name, site in self.sites().items():
            if isinstance(site.operator, OwnStream):
                site.operator.reseed(stream(*names, name))


def assemble(spec: NetworkSpec, seed: int) -> Network:
    """A network on the CPU. A layer's starting weights depend on the seed and its own shape, never on the operator."""
    outputs = spec.outputs
    seed_everything(stream(seed, "weights"), torch.device("cpu"))
    try:
        model = spec.architecture.build(spec.shape[0], outputs).eval()
        network = Network(model)
        sites = [module for module in model.modules() if isinstance(module, Site)]
        swapped = swapped_sites(sites, spec.pool)
        hooks = [site.register_forward_pre_hook(partial(_fill, network, spec, swapped, seed)) for site in sites]
        hooks += [
            module.register_forward_pre_hook(partial(_seed_layer, stream(seed, "weights", name)), prepend=True)
            for name, module in model.named_modules()
            if issubclass(type(module), LazyModuleMixin)
        ]
        with torch.no_grad():
            logits = model(torch.rand(2, *spec.shape))
    except (InputError, OperatorError):
        raise
    except Exception as error:
        size = "×".join(map(str, spec.shape[1:]))
        if "Kernel size can't be greater" in str(error):
            raise InputError(_shrunk(f"the map of a {size} image shrinks to nothing before a convolution")) from error
        raise InputError(f"it fails on {size} images with {describe(error)}") from error
    for hook in hooks:
        hook.remove()
    if unused := [site.name for site in sites if not hasattr(site, "operator")]:
        raise InputError(f"its forward never calls the site {unused[0]}")
    if (shape := getattr(logits, "shape", type(logits).__name__)) != (2, outputs):
        raise InputError(f"for 2 images it must return 2×{outputs} logits, not {shape}")
    return network


def _shrunk(problem: str) -> str:
    return f"{problem}: use a smaller pool.size, or a larger input_size for the architecture"


def _seed_layer(seed: int, *_: object) -> None:
    torch.default_generator.manual_seed(seed)


def _fill(
    network: Network, spec: NetworkSpec, swapped: dict[str, Geometry], seed: int, site: Site, inputs: tuple[Tensor]
) -> None:
    """Build a site's operator, now that the map it receives is known."""
    if hasattr(site, "operator"):
        return
    (x,), geometry = inputs, swapped.get(site.name, site.geometry)
    operator = spec.operator if site.name in swapped else _DEFAULTS[site.default]
    channels, height, width = x.shape[1:]
    if not isinstance(operator, Identity):
        try:
            geometry.output(min(height, width))
        except InputError as error:
            raise InputError(_shrunk(f"at {site.name}, {error}")) from error
    with borrowed(stream(seed, "operator", site.name)), _blaming_operator(site.name):
        if operator.head_only and site.name != HEAD:
            raise InputError("it works only at a head: set pool.sites to head")
        module = operator.build(channels, geometry).eval()
        state = random_state()
        pooled = module(x.clone())
        if pooled.dim() != 4 or len(pooled) != len(x):
            raise TypeError(f"it turned the shape {tuple(x.shape)} into {tuple(pooled.shape)}, not N×C×H×W")
        copy.deepcopy(module).train()(x.clone())
        site.operator = module if random_state() == state else OwnStream(module)
    if site.name in swapped:
        network.swaps.append(SwappedSite(site.name, geometry, (channels, height, width), tuple(pooled.shape[1:])))


@contextmanager
def _blaming_operator(site: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise OperatorRefusal(f"{error} (at {site})") from error
    except Exception as error:
        raise OperatorError(f"at {site}: {describe(error)}") from error
