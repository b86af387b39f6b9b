"""Derives one module that computes a whole cohort from any architecture, by tracing it with torch.fx."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from poolbench.errors import describe_briefly
from poolbench.fast.effects import DispatchWatcher, Untraceable, watching_calls
from poolbench.fast.fusion.layers import FusedLayers
from poolbench.fast.fusion.runs import fuse_runs
from poolbench.fast.kernels.planning import first_reason
from poolbench.fast.stacking import layers as stacked
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.fast.stacking.site import StackedSite
from poolbench.network.random_streams import RandomState
from poolbench.network.rerouting import Rerouted
from poolbench.plugin import Site

_ELEMENTWISE_LAYERS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardswish),
    *(nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Identity),
)
_ARITHMETIC = {operator.add, operator.sub, operator.mul, torch.add}
_ELEMENTWISE_CALLS = {
    *(torch.relu, torch.sigmoid, torch.tanh),
    *(F.relu, F.leaky_relu, F.elu, F.gelu, F.silu, "relu", "sigmoid", "tanh", "contiguous"),
}
_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys([nn.ReLU, torch.relu, F.relu, "relu"], "relu"),
    **dict.fromkeys([nn.Tanh, torch.tanh, "tanh"], "tanh"),
}
_SIGNS_OF_READING = ("control flow", "'len'", "'Proxy'", "cannot be iterated")
"""In the errors of torch.fx."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A layer with tensors of its own is called for each trial, unless a site lies within it."""
        if isinstance(self.root, Rerouted) and module in self.root.callers():  # its call must be seen, to be rerouted
            return False
        owns_tensors = module._parameters or module._buffers
        whole = bool(owns_tensors) and not any(isinstance(inner, Site) for inner in module.modules())
        return whole or isinstance(module, Site) or super().is_leaf_module(module, name)


class _NothingComputed(DispatchWatcher):
    """While a forward is traced, an operation on real tensors would run this once and never again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        raise Untraceable(f"its forward calls {name} on tensors that do not come from its input")


def _trace(model: nn.Module, training: bool) -> fx.Graph:
    """The model's forward in one mode. Raises `Untraceable` if it does anything that the graph does not hold."""
    model.train(training)
    random_state = RandomState.now()
    try:
        with torch.set_grad_enabled(training), _NothingComputed(), watching_calls() as effects:
            graph = _Tracer().trace(model)
    except Untraceable:
        raise
    except Exception as error:
        if any(sign in str(error) for sign in _SIGNS_OF_READING):
            raise Untraceable("its forward needs a tensor's values or size in Python, which a trace lacks") from error
        raise Untraceable(f"torch.fx cannot trace it ({describe_briefly(error)})") from error
    if RandomState.now() != random_state:
        raise Untraceable("its forward makes random choices that a trace would fix")
    if effects:
        raise Untraceable(effects[0])
    return graph


class Stack(nn.Module):
    """Takes N×C×H×W images to M×N×K logits. Raises if the architecture cannot be stacked.

    `kernels` and `own_layers` say whether it may use pooling kernels, and our own convolutions, BatchNorm and dense
    layers. They are chosen for batches of `batch_size` images.
    """

    def __init__(
        self, models: Sequence[nn.Module], buffer: ParameterBuffer, kernels: bool, own_layers: bool, batch_size: int
    ) -> None:
        super().__init__()
        self._models, self._buffer, self._kernels, self._own_layers = tuple(models), buffer, kernels, own_layers
        self._batch_size = batch_size
        self._layers: dict[tuple[str, bool], nn.Module] = {}
        """By name, and for a site also by mode, since its kernels are."""
        self._shares_input: dict[str, bool] = {}
        if len(list(models[0].named_parameters(remove_duplicate=False))) != len(list(models[0].parameters())):
            raise Untraceable("its layers share weights")
        # Tracing fixes `self.training`, so each mode has its own graph.
        self.trains, self.evaluates = self._convert(training=True), self._convert(training=False)

    def forward(self, x: Tensor) -> Tensor:
        # Called as a module, a graph would print its own source at any error.
        logits: Tensor = (self.trains if self.training else self.evaluates).forward(x)
        return logits

    def kernel_use(self, trial: int) -> str | None:
        """None if a kernel has pooled for this trial in training, or else why none has."""
        sites = [each for each in self.trains.modules() if isinstance(each, StackedSite) and not each.is_empty]
        return first_reason([site.refusals[trial] for site in sites] or ["the network does not pool"])

    def has_used_own_layers(self) -> bool:
        return any(layer.has_used_own for layer in self.modules() if isinstance(layer, FusedLayers))

    def _convert(self, training: bool) -> nn.Module:
        graph = _trace(self._models[0], training)
        self._refuse_shared_changes(graph)
        self._fuse_activations(graph)
        nodes = list(graph.nodes)
        images = nodes[0]
        shared = all(self._is_dense_conv(user) for user in images.users)
        if not shared:
            with graph.inserting_after(images):
                copies = graph.call_method("repeat", (images, 1, len(self._models), 1, 1))
            images.replace_all_uses_with(copies, lambda user: user is not copies)
        modules: dict[str, nn.Module] = {}
        replacement: Callable[..., Any] | None
        for node in nodes[1:-1]:
            if node.op == "call_module":
                replacement = node.meta["layer"] = self._layer(node, shared and images in node.all_input_nodes)
            elif node.op in ("call_function", "call_method"):
                replacement = self._call(node)
            else:
                raise Untraceable(f"its forward uses {node.target} directly")
            if isinstance(replacement, nn.Module):
                node.op, node.target = "call_module", f"step{len(modules)}"
                modules[node.target] = replacement
            elif replacement:
                node.op, node.target = "call_function", replacement
        if self._own_layers:
            fuse_runs(graph, modules, self._batch_size)
        return fx.GraphModule(modules, graph)

    def _refuse_shared_changes(self, graph: fx.Graph) -> None:
        """A graph does not show that a change in place also reaches the value's other users."""
        for node in graph.nodes:
            name = str(getattr(node.target, "__name__", node.target)) if node.op != "call_module" else ""
            in_place = (
                (name.endswith("_") and not name.endswith("__")) or node.kwargs.get("inplace") or "out" in node.kwargs
            )
            if in_place and any(len(source.users) > 1 for source in node.all_input_nodes[:1]):
                raise Untraceable(f"its forward changes a value in place, with {name}, and also uses it elsewhere")

    def _fuse_activations(self, graph: fx.Graph) -> None:
        """Hand a ReLU or tanh that only feeds a site to that site, unless it is a head, whose kernels may sort."""
        for node in graph.nodes:
            site: Any = self._module(node)
            if _is_plain_site(site) and node.args and not site.geometry.output_size:
                source = node.all_input_nodes[0]
                layer = self._module(source)
                activation = _ACTIVATIONS.get(source.target if layer is None else _is_ordinary(layer) and type(layer))
                if activation and source.args and len(source.users) == len(source.args[0].users) == 1:
                    node.args = source.args[0], activation
                    graph.erase_node(source)

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self._models[0].get_submodule(str(node.target)) if node.op == "call_module" else None

    def _is_dense_conv(self, node: fx.Node) -> bool:
        layer = self._module(node)
        return type(layer) is nn.Conv2d and _is_ordinary(layer) and layer.groups == 1

    def _layer(self, node: fx.Node, shared_input: bool) -> Callable[..., Any]:
        name = str(node.target)
        layers: list[Any] = [model.get_submodule(name) for model in self._models]
        layer, kind = layers[0], type(layers[0]) if _is_ordinary(layers[0]) else None
        if self._shares_input.setdefault(name, shared_input) != shared_input:
            raise Untraceable(f"{name} is applied both to the images and to a map")
        if kind is nn.ReLU and self._may_overwrite_input(node):
            return torch.relu_
        if kind in (nn.Dropout, nn.Dropout2d):
            return self._dropout(layer.p, layer.training, whole_channels=kind is nn.Dropout2d)
        key = name, isinstance(layer, Site) and self._models[0].training
        if key not in self._layers:
            self._layers[key] = self._stack(layers, kind, shared_input)
        return self._layers[key]

    def _may_overwrite_input(self, node: fx.Node) -> bool:
        """Neither a convolution nor BatchNorm needs its output for its gradient."""
        source = node.all_input_nodes[0]
        return len(source.users) == 1 and isinstance(source.meta.get("layer"), Conv | stacked.BatchNorm)

    def _stack(self, layers: list[Any], kind: type | None, shared_input: bool) -> nn.Module:
        """`kind` is the layers' class, if they do no more than that class does."""
        layer = layers[0]
        if _is_plain_site(layer):
            return StackedSite([site.operator for site in layers], self._kernels, self._batch_size)
        if kind is nn.Conv2d:
            return Conv(layers, self._buffer, shared_input)
        if kind is nn.Linear:
            return stacked.Linear(layers, self._buffer)
        if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and layer.affine and layer.track_running_stats and layer.momentum:
            return stacked.BatchNorm(layers, self._buffer)
        if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return stacked.Flatten(len(layers))
        return layer if kind in _ELEMENTWISE_LAYERS else stacked.EachTrial(layers)

    def _dropout(self, rate: float, training: bool, whole_channels: bool) -> nn.Module:
        return stacked.Dropout(len(self._models), rate, whole_channels) if training and rate else nn.Identity()

    def _call(self, node: fx.Node) -> Callable[..., Any] | None:
        """What replaces a function or a method; None if it works on stacked values as it is."""
        target, trials = node.target, len(self._models)
        if target in _ELEMENTWISE_CALLS:
            return None
        if target in _ARITHMETIC and callable(target):
            return stacked.Arithmetic([target] * trials)
        if target in (torch.flatten, "flatten") and (*node.args[1:], *node.kwargs.values()) == (1,):
            node.args, node.kwargs = node.args[:1], {}
            return stacked.Flatten(trials)
        if target in (F.dropout, F.dropout2d):
            options: dict[str, Any] = dict(node.kwargs)
            node.kwargs = {}
            return self._dropout(options["p"], options["training"], whole_channels=target is F.dropout2d)
        if isinstance(target, str):  # `view` fails on channels_last, where `reshape` copies
            target = partial(_method, "reshape" if target == "view" else target)
        return stacked.EachTrial([target] * trials)


def _method(name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _is_ordinary(layer: nn.Module) -> bool:
    """It does what its class does, with zero padding, and all its weights train."""
    trains = all(weight.requires_grad for weight in layer.parameters())
    return not _has_own_methods(layer) and trains and getattr(layer, "padding_mode", "zeros") == "zeros"


def _is_plain_site(layer: nn.Module | None) -> bool:
    return type(layer) is Site and not _has_own_methods(layer)


def _has_own_methods(layer: nn.Module) -> bool:
    return any(callable(getattr(type(layer), name, None)) for name in vars(layer))
