"""Builds one trial's network: the architecture, with operators in its sites and every lazy layer sized."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from poolbench.datasets.cache import Decoded
from poolbench.errors import InputError, describe
from poolbench.network.finding import FoundPool
from poolbench.network.freezing import is_within, named_weights, set_weights
from poolbench.network.prototype import Prototype, build_model, prototype_for
from poolbench.network.random_streams import OwnStream, RandomState, borrowed, generator, stream_seed
from poolbench.network.rerouting import Rerouted, RoutedSite, replace_module
from poolbench.network.sites import OWN_OPERATORS, OperatorRefusal, Placement, placements
from poolbench.network.sizing import Sizes, resizing
from poolbench.operators.identity import Identity
from poolbench.plugin import Architecture, Geometry, Operator, Site
from poolbench.plugin.architecture import is_head
from poolbench.recipe.sections import Pool, Setting


class OperatorError(RuntimeError):
    """The operator's own code raised. That fails its trials; it does not make the recipe unusable."""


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
    prototype: Prototype | None = None
    restarted: list[str] = field(default_factory=list)
    """The layers that start afresh, because an operator gives them another width."""

    @property
    def layers(self) -> nn.Module:
        """The module that the architecture built. Recipes name its layers."""
        return self.model.model if isinstance(self.model, Rerouted) else self.model

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.prototype:
            set_weights(self.layers, self.prototype.frozen_weights(device, dtype))
        self.model.to(device, dtype)

    def frozen(self) -> set[nn.Parameter]:
        """The weights that the recipe freezes. All trials share them, so none may change or save them."""
        paths = self.prototype.frozen.weights if self.prototype else ()
        return {weight for path, weight in named_weights(self.layers).items() if path in paths} if paths else set()

    def backbone(self) -> set[nn.Parameter]:
        """The weights that train at the backbone's rate: those before the head, and pretrained hidden layers."""
        if not (prototype := self.prototype):
            return set()
        paths, fresh = prototype.backbone.weights | prototype.pretrained, [*prototype.classifiers, *self.restarted]
        weights = named_weights(self.layers).items()
        return {weight for path, weight in weights if path in paths and not is_within(path, fresh)} - self.frozen()

    def sites(self) -> dict[str, Site]:
        return {module.name: module for module in self.model.modules() if isinstance(module, Site)}

    def shapes(self) -> list[str]:
        """Equal for networks that differ in nothing but their operators and their weights' values."""
        routes = self.model.routes if isinstance(self.model, Rerouted) else ()
        return [*(f"{swap.site} {swap.after}" for swap in self.swaps), *map(repr, routes)]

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
        """The trial's own parameters and buffers by name, also the buffers that a `state_dict` leaves out."""
        named, frozen = (*self.model.named_parameters(), *self.model.named_buffers()), self.frozen()
        return {name: each.detach() for name, each in named if each not in frozen}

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
    with _blaming_architecture(spec):
        if prototype := prototype_for(spec.architecture, spec.shape, outputs):
            placed = placements(prototype.pools, spec.pool, spec.operator)
            network = Network(_with_sites(prototype, placed, seed), prototype=prototype)
        else:
            network = Network(build_model(spec.architecture, spec.shape[0], outputs, seed))
            declared = [FoundPool.of(module) for module in network.model.modules() if isinstance(module, Site)]
            placed = placements(declared, spec.pool, spec.operator)
            _check_class_tokens(declared, placed)
    sites = list(network.sites().values())
    with _blaming_architecture(spec, network), ExitStack() as hooks, torch.no_grad():
        for site in sites:
            hooks.enter_context(site.register_forward_pre_hook(partial(_fill, network, placed, seed)))
        for name, module in network.layers.named_modules():
            if issubclass(type(module), LazyModuleMixin):
                seed_layer = partial(_seed_layer, stream_seed(seed, "weights", name))
                hooks.enter_context(module.register_forward_pre_hook(seed_layer, prepend=True))
        if prototype and isinstance(network.model, Rerouted):
            hooks.enter_context(prototype.sizing_quickly(network.model))
            hooks.enter_context(resizing(network.layers, seed, partial(_allow_restart, network, prototype)))
        logits = network.model(torch.rand(2, *spec.shape, generator=generator("sizing")))
    if unused := [site.name for site in sites if not hasattr(site, "operator")]:
        raise InputError(f"its forward never calls the site {unused[0]}")
    if (shape := getattr(logits, "shape", type(logits).__name__)) != (2, outputs):
        problem = f"for 2 images it must return 2×{outputs} logits, not {shape}"
        raise _misfit(network, problem) or InputError(problem)
    return network


def _with_sites(prototype: Prototype, placed: Mapping[str, Placement], seed: int) -> Rerouted:
    """A trial's copy of the model, with a site in place of each pool that is swapped."""
    _check_class_tokens(prototype.pools, placed)
    model, routed = prototype.new_model(seed), []
    for pool in (pool for pool in prototype.pools if pool.name in placed):
        if not (pool.route and pool.geometry):
            continue
        site = Site(pool.name, **vars(pool.geometry)).eval()
        if pool.module:
            replace_module(model, model.get_submodule(pool.module), site)
        else:
            takes_class_token = placed[pool.name].operator.takes_class_token
            routed.append(RoutedSite(site, replace(pool.route, takes_class_token=takes_class_token)))
    taken = {place for site in routed for place in (site.route.reads, site.route.returns)}
    flattens = [place for place in prototype.flattens if place not in taken]
    return Rerouted(model, copy.deepcopy(prototype.preprocess), routed, flattens).eval()


def _check_class_tokens(pools: list[FoundPool], placed: Mapping[str, Placement]) -> None:
    for pool in pools:
        has_one = pool.route and pool.route.has_class_token
        if pool.name in placed and placed[pool.name].operator.takes_class_token and not has_one:
            raise OperatorRefusal(
                f"there is no class token at {pool.name}: it needs the head of a transformer with one"
            )


def _allow_restart(network: Network, prototype: Prototype, path: str, sizes: Sizes) -> None:
    """A layer after the head may start afresh at another width. One in a pretrained backbone would lose its weights."""
    weight = f"{path}.weight"
    if weight in prototype.frozen.weights or weight in prototype.pretrained & prototype.backbone.weights:
        state = "frozen" if weight in prototype.frozen.weights else "pretrained"
        problem = f"the {state} layer {path} cannot be resized"
        raise _misfit(network, problem) or InputError(problem)
    network.restarted.append(path)


@contextmanager
def _blaming_architecture(spec: NetworkSpec, network: Network | None = None) -> Iterator[None]:
    try:
        yield
    except (InputError, OperatorError):
        raise
    except Exception as error:
        size = "×".join(map(str, spec.shape[1:]))
        if "Kernel size can't be greater" in str(error) or "Output size is too small" in str(error):
            layer = "convolution" if "Kernel" in str(error) else "pool"
            raise InputError(_shrunk(f"the map of a {size} image shrinks to nothing before a {layer}")) from error
        misfit = network and _misfit(network, f"the model then fails with {describe(error)}")
        raise misfit or InputError(f"it fails on {size} images with {describe(error)}") from error


def _misfit(network: Network, consequence: str) -> InputError | None:
    """The error for an unchanged model that works with its own pooling, if a site now returns another shape."""
    own = {pool.name: pool.geometry for pool in network.prototype.pools} if network.prototype else {}
    for swap in reversed(network.swaps):
        if geometry := own.get(swap.site):
            expected = swap.before[0], *map(geometry.output, swap.before[1:])
            if swap.after != expected:
                now, before = ("×".join(map(str, shape)) for shape in (swap.after, expected))
                kind = OperatorRefusal if geometry == swap.geometry else InputError
                return kind(
                    f"{swap.site} returns {now} where the model's own pooling returns {before}, and {consequence}:"
                    " keep that shape, or swap other sites"
                )
    return None


def _shrunk(problem: str) -> str:
    return f"{problem}: use a smaller pool.size, or a larger input_size for the architecture"


def _seed_layer(seed: int, *_: object) -> None:
    torch.default_generator.manual_seed(seed)


def _fill(network: Network, placed: Mapping[str, Placement], seed: int, site: Site, inputs: tuple[Tensor]) -> None:
    """Build a site's operator, now that the map it receives is known."""
    if hasattr(site, "operator"):
        return
    (x,), (operator, geometry) = inputs, placed.get(site.name, (OWN_OPERATORS[site.default], site.geometry))
    channels, height, width = x.shape[1:]
    if not isinstance(operator, Identity):
        try:
            geometry.output(min(height, width))
        except InputError as error:
            raise InputError(_shrunk(f"at {site.name}, {error}")) from error
    operator_seed, windows = stream_seed(seed, "operator", site.name), geometry.on(height, width)
    with _blaming_operator(site.name):
        if operator.head_only and not is_head(site.name):
            raise InputError("it works only at a head: set pool.sites to head")
        with borrowed(operator_seed):
            pooled, is_random = _try_out(operator.model_copy(deep=True).build(channels, windows), x)
        with borrowed(operator_seed):
            network.operators[site.name] = operator.model_copy(deep=True)
            module = network.operators[site.name].build(channels, windows)
        module.eval()
        site.operator = OwnStream(module) if is_random else module
        site.operator.training = False
    if site.name in placed:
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
