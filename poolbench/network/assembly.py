"""Builds one trial's network: the architecture, with operators in its sites and every lazy layer sized."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from poolbench.datasets.cache import Decoded
from poolbench.errors import InputError, describe
from poolbench.network.random_streams import CPU, OwnStream, RandomState, borrowed, seed_everything, stream_seed
from poolbench.network.sites import swapped_sites
from poolbench.operators.identity import Identity
from poolbench.operators.standard import Avg, Max
from poolbench.plugin import Architecture, Geometry, Operator, Site
from poolbench.plugin.architecture import HEAD
from poolbench.recipe.sections import Pool, Setting

_DEFAULTS: dict[str, Operator] = {"max": Max(), "avg": Avg(), "identity": Identity()}


class OperatorError(RuntimeError):
    """The operator's own code raised. That fails its trials; it does not make the recipe unusable."""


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
    operators: dict[str, Operator] = field(default_factory=dict)
    """By site. Each site has its own copy, so that no two sites or trials share an operator's state."""

    def sites(self) -> dict[str, Site]:
        return {module.name: module for module in self.model.modules() if isinstance(module, Site)}

    def module_at(self, site: str) -> nn.Module:
        """The module that the site's operator built."""
        module = self.sites()[site].operator
        return module.module if isinstance(module, OwnStream) else module

    def parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights of the architecture's layers, and those of the operators. Frozen ones are among them."""
        own = {id(weight) for site in self.sites().values() for weight in site.parameters()}
        weights = list(self.model.parameters())
        return [w for w in weights if id(w) not in own], [w for w in weights if id(w) in own]

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and buffer by name, also the buffers that a `state_dict` leaves out."""
        return {name: each.detach() for name, each in (*self.model.named_parameters(), *self.model.named_buffers())}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])

    def own_streams(self) -> list[OwnStream]:
        return [site.operator for site in self.sites().values() if isinstance(site.operator, OwnStream)]

    def reseed(self, *names: object) -> None:
        for name, site in self.sites().items():
            if isinstance(site.operator, OwnStream):
                site.operator.reseed(stream_seed(*names, name))


def assemble(spec: NetworkSpec, seed: int) -> Network:
    """A network on the CPU. A layer's starting weights depend on the seed and its own shape, never on the operator."""
    outputs = spec.outputs
    seed_everything(stream_seed(seed, "weights"), CPU)
    try:
        model = spec.architecture.model_copy(deep=True).build(spec.shape[0], outputs)
        model.eval()
        network = Network(model)
        sites = [module for module in model.modules() if isinstance(module, Site)]
        swapped = swapped_sites(sites, spec.pool)
        hooks = [site.register_forward_pre_hook(partial(_fill, network, spec, swapped, seed)) for site in sites]
        hooks += [
            module.register_forward_pre_hook(partial(_seed_layer, stream_seed(seed, "weights", name)), prepend=True)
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
    operator = spec.operator.at_site(site.name) if site.name in swapped else _DEFAULTS[site.default]
    channels, height, width = x.shape[1:]
    if not isinstance(operator, Identity):
        try:
            geometry.output(min(height, width))
        except InputError as error:
            raise InputError(_shrunk(f"at {site.name}, {error}")) from error
    operator_seed = stream_seed(seed, "operator", site.name)
    with _blaming_operator(site.name):
        if operator.head_only and site.name != HEAD:
            raise InputError("it works only at a head: set pool.sites to head")
        with borrowed(operator_seed):
            pooled, is_random = _try_out(operator.model_copy(deep=True).build(channels, geometry), x)
        with borrowed(operator_seed):
            network.operators[site.name] = operator.model_copy(deep=True)
            module = network.operators[site.name].build(channels, geometry)
        module.eval()
        site.operator = OwnStream(module) if is_random else module
        site.operator.training = False
    if site.name in swapped:
        network.swaps.append(SwappedSite(site.name, geometry, (channels, height, width), tuple(pooled.shape[1:])))


def _try_out(module: nn.Module, x: Tensor) -> tuple[Tensor, bool]:
    """What a spare copy of an operator's module makes of `x`, and whether it draws random numbers in either mode."""
    state = RandomState.now()
    module.eval()
    pooled = module(x.clone())
    if pooled.dim() != 4 or len(pooled) != len(x):
        raise TypeError(f"it turned the shape {tuple(x.shape)} into {tuple(pooled.shape)}, not N×C×H×W")
    module.train()
    module(x.clone())
    return pooled, RandomState.now() != state


@contextmanager
def _blaming_operator(site: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise OperatorRefusal(f"{error} (at {site})") from error
    except Exception as error:
        raise OperatorError(f"at {site}: {describe(error)}") from error
