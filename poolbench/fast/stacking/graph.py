"""Derives one module that computes a whole cohort from any architecture, by tracing it with torch.fx."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from poolbench.fast.kernels.formulas import random_state
from poolbench.fast.stacking import layers as stacked
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.fast.stacking.site import Operators, tanh
from poolbench.plugin import Site

_ELEMENTWISE_LAYERS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Identity)
_ELEMENTWISE_CALLS = {
    *(operator.add, operator.iadd, operator.sub, operator.mul, torch.add, torch.relu, torch.sigmoid),
    *(F.relu, F.leaky_relu, F.elu, F.gelu, F.silu, "relu", "sigmoid", "contiguous"),
}
_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys([nn.ReLU, torch.relu, F.relu, "relu"], "relu"),
    **dict.fromkeys([nn.Tanh, torch.tanh, "tanh"], "tanh"),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A layer with tensors of its own is called for each member, unless a site lies within it."""
        owns_tensors = module._parameters or module._buffers
        whole = bool(owns_tensors) and not any(isinstance(inner, Site) for inner in module.modules())
        return whole or isinstance(module, Site) or super().is_leaf_module(module, name)


class Stack(nn.Module):
    """Takes N×C×H×W images to M×N×K logits. Raises if the architecture cannot be stacked."""

    def __init__(self, models: Sequence[nn.Module], table: ParameterBuffer) -> None:
        super().__init__()
        self._models, self._table = tuple(models), table
        self._layers: dict[str, nn.Module] = {}
        self._shares_input: dict[str, bool] = {}
        if len(list(models[0].named_parameters(remove_duplicate=False))) != len(list(models[0].parameters())):
            raise TypeError("layers share weights")
        # Tracing fixes `self.training`, so each mode has its own graph.
        self.trains, self.evaluates = self._convert(training=True), self._convert(training=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.trains(x) if self.training else self.evaluates(x)
        return logits

    def _convert(self, training: bool) -> nn.Module:
        state = random_state()
        graph = _Tracer().trace(self._models[0].train(training))
        if random_state() != state:
            raise TypeError("its forward makes random choices that a trace would fix")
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
                node.meta["layer"] = node.target
                replacement = self._layer(node, shared and images in node.all_input_nodes)
            elif node.op in ("call_function", "call_method"):
                replacement = self._call(node)
            else:
                raise TypeError(f"its forward uses {node.target} directly")
            if isinstance(replacement, nn.Module):
                node.op, node.target = "call_module", f"step{len(modules)}"
                modules[node.target] = replacement
            elif replacement:
                node.op, node.target = "call_function", replacement
        _tell_convolutions_their_readers(graph, modules)
        return fx.GraphModule(modules, graph)

    def _fuse_activations(self, graph: fx.Graph) -> None:
        """Hand a ReLU or tanh that only feeds a site to that site."""
        for node in graph.nodes:
            if node.op == "call_module" and isinstance(self._module(node), Site):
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
        if self._shares_input.setdefault(name, shared_input) != shared_input:
            raise TypeError(f"{name} is applied both to the images and to a map")
        if type(layers[0]) is nn.Tanh and _is_ordinary(layers[0]):
            return tanh
        if type(layers[0]) is nn.ReLU and _is_ordinary(layers[0]) and self._may_overwrite_input(node):
            return torch.relu_
        if name not in self._layers:
            self._layers[name] = self._stack(layers, shared_input)
        return self._layers[name]

    def _may_overwrite_input(self, node: fx.Node) -> bool:
        """Neither a convolution nor BatchNorm needs its output for its gradient."""
        source = node.all_input_nodes[0]
        layer = self._layers.get(source.meta.get("layer", ""))
        return len(source.users) == 1 and isinstance(layer, Conv | stacked.BatchNorm)

    def _stack(self, layers: list[Any], shared_input: bool) -> nn.Module:
        layer, kind, members = layers[0], type(layers[0]), len(layers)
        if kind is Site:
            return Operators([site.operator for site in layers])
        if not _is_ordinary(layer):
            return stacked.EachMember(layers)
        if kind is nn.Conv2d:
            return Conv(layers, self._table, shared_input)
        if kind is nn.Linear:
            return stacked.Linear(layers, self._table)
        if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and layer.affine and layer.track_running_stats and layer.momentum:
            return stacked.BatchNorm(layers, self._table)
        if kind in (nn.Dropout, nn.Dropout2d):
            return stacked.Dropout(members, layer.p, whole_channels=kind is nn.Dropout2d)
        if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return stacked.Flatten(members)
        return layer if kind in _ELEMENTWISE_LAYERS else stacked.EachMember(layers)

    def _call(self, node: fx.Node) -> Callable[..., Any] | None:
        """What replaces a function or a method; None if it works on stacked values as it is."""
        target, members = node.target, len(self._models)
        if target in _ELEMENTWISE_CALLS:
            return None
        if target in (torch.tanh, "tanh"):
            return tanh
        if target in (torch.flatten, "flatten") and (*node.args[1:], *node.kwargs.values()) == (1,):
            node.args, node.kwargs = node.args[:1], {}
            return stacked.Flatten(members)
        if target in (F.dropout, F.dropout2d) and node.kwargs["training"] == self._models[0].training:
            rate: Any = node.kwargs["p"]
            node.kwargs = {}
            return stacked.Dropout(members, rate, whole_channels=target is F.dropout2d)
        if isinstance(target, str):  # `view` fails on channels_last, where `reshape` copies
            target = partial(_method, "reshape" if target == "view" else target)
        return stacked.EachMember([target] * members)


def _tell_convolutions_their_readers(graph: fx.Graph, modules: dict[str, nn.Module]) -> None:
    """A 2×2 pool never reads the last row of a 13×13 map, so that row need not be computed."""
    for node in graph.nodes:
        if isinstance(modules.get(node.target), Conv) and len(node.users) == 1:
            site = modules.get(next(iter(node.users)).target)
            if isinstance(site, Operators) and (windows := site.windows()):
                node.kwargs = {**node.kwargs, "windows": windows}


def _method(name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _is_ordinary(layer: nn.Module) -> bool:
    """It does what its class does, with zero padding, and all its weights train."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    trains = all(weight.requires_grad for weight in layer.parameters())
    return not hooked and trains and getattr(layer, "padding_mode", "zeros") == "zeros"


class Alone(nn.Module):
    """A cohort of one that cannot be stacked: the module as it was written."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x.contiguous())
        return logits[None]
