"""Finds the runs of layers in a stacked graph that can be computed together."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import fx, nn

from poolbench.fast.fusion.layers import FusedLayers, Layer
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.layers import BatchNorm, Linear
from poolbench.fast.stacking.site import StackedSite

_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys([nn.ReLU, torch.relu, torch.relu_, F.relu], "relu"),
    **dict.fromkeys([nn.Tanh, torch.tanh], "tanh"),
    **dict.fromkeys([nn.SiLU, F.silu], "silu"),
    **{nn.ReLU6: "relu6", nn.Hardswish: "hardswish"},
}


def fuse_runs(graph: fx.Graph, modules: dict[str, nn.Module], batch_size: int) -> None:
    """Replace each run by one call of `FusedLayers`. A run starts at a layer with weights."""
    for node in list(graph.nodes):
        if type(_module(node, modules)) is nn.Identity and node.args:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    calls = Counter(_module(node, modules) for node in graph.nodes)
    repeated = {module for module, count in calls.items() if module and count > 1}
    for first in graph.nodes:
        if not (isinstance(_module(first, modules), Conv | Linear | BatchNorm) and (layer := _layer(first, modules))):
            continue
        layers = [layer]
        # Only the very next node joins, so that no layer comes to run before another with which it shares state.
        while list(first.users) == [following := first.next] and (layer := _layer(following, modules)):
            layers.append(layer)
            following.replace_all_uses_with(first)
            graph.erase_node(following)
        modules[str(first.target)] = FusedLayers(layers, batch_size, repeated)


def _module(node: fx.Node, modules: dict[str, nn.Module]) -> nn.Module | None:
    return modules[str(node.target)] if node.op == "call_module" else None


def _layer(node: fx.Node, modules: dict[str, nn.Module]) -> Layer | None:
    module, arguments = _module(node, modules), node.args
    if not arguments or node.kwargs.keys() - {"inplace"}:
        return None
    if isinstance(module, StackedSite):
        return Layer(module, str(arguments[1]) if arguments[1:] else None) if module.geometry else None
    if isinstance(module, Conv | Linear | BatchNorm):
        return Layer(module)
    function = node.target if module is None else module
    name = _ACTIVATIONS.get(function if module is None else type(module))
    return Layer(function, name) if name and callable(function) else None
