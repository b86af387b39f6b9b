"""A run of stacked layers, each the only reader of the one before, divided into chains."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from poolbench.fast.convolutions import products
from poolbench.fast.convolutions.dense import Dense
from poolbench.fast.convolutions.stage import Convolution
from poolbench.fast.fusion import algorithms
from poolbench.fast.fusion.chain import Chain
from poolbench.fast.fusion.pointwise import Pointwise
from poolbench.fast.fusion.pool import Pool
from poolbench.fast.kernels.formulas import Activation
from poolbench.fast.kernels.stage import Shape, Stage, Tensors
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.layers import BatchNorm, Linear
from poolbench.fast.stacking.site import StackedSite

_LEAST_NORMALISED = 2**17
"""Values in a batch. Smaller maps do not repay the Python that BatchNorm takes as a stage."""

_Weights = Callable[[Tensor | None], Tensors]
"""Gives a stage's weights, from the moments of the map before its chain."""


class Layer(NamedTuple):
    """A convolution, a dense layer, BatchNorm, a site whose operators reduce windows, or an activation."""

    module: Callable[..., Tensor]
    activation: str | None = None
    """What the layer is, or what a site applies before it pools."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.module(x, self.activation) if isinstance(self.module, StackedSite) else self.module(x)


class _Chained(NamedTuple):
    chain: Chain
    weights: Sequence[_Weights]


class FusedLayers(nn.Module):
    """Algorithms are chosen for batches of `batch_size` images, so that every batch takes the same ones."""

    def __init__(self, layers: Sequence[Layer], batch_size: int, repeated: Collection[nn.Module]) -> None:
        """`repeated` are the modules that the network calls more than once."""
        super().__init__()
        self.layers, self._batch_size, self._repeated = tuple(layers), batch_size, repeated
        self.parts = nn.ModuleList(layer.module for layer in layers if isinstance(layer.module, nn.Module))
        self.has_used_own = False
        self._steps: dict[tuple[object, ...], list[Layer | _Chained]] = {}

    def forward(self, x: Tensor) -> Tensor:
        """`x` is a stacked map, or stacked vectors, which a chain takes as a map of one position."""
        trials, moments = len(x) if x.dim() == 3 else 0, None
        has_dense_layers = any(isinstance(layer.module, Linear) for layer in self.layers)
        is_usual = products.serves(x) and (trials or not has_dense_layers)
        for step in self._steps_for(_as_map(x) if trials else x) if is_usual else self.layers:
            if not isinstance(step, _Chained):
                x = step(x)
                continue
            x, moments = step.chain(_as_map(x) if trials else x, [weights(moments) for weights in step.weights])
            x = x.view(len(x), trials, -1).transpose(0, 1) if trials else x
        return x

    def _steps_for(self, x: Tensor) -> list[Layer | _Chained]:
        if (key := (x.shape, x.dtype, x.requires_grad, torch.is_grad_enabled())) not in self._steps:
            shapes = _needed_shapes(self.layers, (*x.shape[2:], x.shape[1]))
            planner = _Planner(x, self._batch_size, self._repeated)
            for layer, needed in zip(self.layers, shapes, strict=True):
                planner.add(layer, needed)
            planner.end_chain()
            self._steps[key] = planner.steps
            self.has_used_own |= any(isinstance(step, _Chained) for step in planner.steps)
        return self._steps[key]


def _as_map(vectors: Tensor) -> Tensor:
    return vectors.transpose(0, 1).reshape(vectors.shape[1], -1, 1, 1)


def _output(layer: Layer, shape: Shape) -> Shape:
    if isinstance(layer.module, Linear):
        return *shape[:2], layer.module.weight.shape[:2].numel()
    return layer.module.output(shape) if isinstance(layer.module, Conv | StackedSite) else shape


def _needed_shapes(layers: Sequence[Layer], shape: Shape) -> list[Shape]:
    """How much of each layer's result is ever read. A 2×2 pool never reads the last row of a 13×13 map."""
    shapes = [shape]
    for layer in layers:
        shapes.append(_output(layer, shapes[-1]))
    for place in reversed(range(1, len(layers))):
        module, read = layers[place].module, shapes[place + 1][:2]
        if isinstance(module, Conv | StackedSite):
            read = module.read(read) or shapes[place][:2]
        elif isinstance(module, BatchNorm) and module.is_training:
            continue
        shapes[place] = *map(min, read, shapes[place]), shapes[place][2]
    return shapes[1:]


class _Planner:
    """A chain holds one convolution, whose chunks it takes, or any number of dense layers.

    It also ends where BatchNorm needs the whole batch.
    """

    def __init__(self, x: Tensor, batch_size: int, repeated: Collection[nn.Module]) -> None:
        self.steps: list[Layer | _Chained] = []
        self._x, self._batch_size, self._repeated, self._needs_grad = x, batch_size, repeated, x.requires_grad
        self._shape: Shape = (*x.shape[2:], x.shape[1])
        self._places: dict[int, Tensor] = {}
        self._stages: list[Stage] = []
        self._weights: list[_Weights] = []

    def add(self, layer: Layer, needed: Shape) -> None:
        module = layer.module
        if isinstance(module, Conv | Linear):
            is_staged = self._add_convolution(module, needed)
        elif isinstance(module, BatchNorm):
            is_staged = self._add_batch_norm(module)
        elif isinstance(module, StackedSite):
            is_staged = self._add_site(module, cast(Activation | None, layer.activation))
        else:
            is_staged = self._add_activation(layer.activation)
        if not is_staged:
            self.end_chain()
            self.steps.append(layer)
            self._shape = _output(layer, self._shape)
        self._needs_grad |= isinstance(module, Conv | Linear | BatchNorm) and torch.is_grad_enabled()

    def end_chain(self, with_moments: bool = False) -> None:
        if self._stages or with_moments:
            shape = self._stages[0].shape if self._stages else self._shape
            self.steps.append(_Chained(Chain(shape, self._stages, with_moments, self._places), self._weights))
        self._stages, self._weights, self._places = [], [], {}

    def _add_stage(self, stage: Stage, weights: _Weights) -> bool:
        self._stages.append(stage)
        self._weights.append(weights)
        self._shape = stage.output
        return True

    def _add_convolution(self, layer: Conv | Linear, needed: Shape) -> bool:
        if not (stage := algorithms.choose(layer, self._shape, needed, self._batch_size)):
            return False
        earlier = [each for each in self._stages if isinstance(each, Convolution | Pool)]
        if not all(isinstance(each, Dense) and isinstance(stage, Dense) for each in earlier):
            self.end_chain()
        if layer not in self._repeated:  # autograd must add up the gradients of several calls
            self._places[len(self._stages)] = algorithms.as_filters(layer.weight_gradient)
        return self._add_stage(stage, lambda _: algorithms.weights_of(layer))

    def _add_batch_norm(self, norm: BatchNorm) -> bool:
        positions = self._shape[0] * self._shape[1]
        if positions == 1 or self._batch_size * math.prod(self._shape) < _LEAST_NORMALISED:
            return False
        if norm.is_training:
            self.end_chain(with_moments=True)
        return self._add_stage(Pointwise(self._shape, normalises=True), partial(norm.table, len(self._x) * positions))

    def _add_activation(self, name: str | None) -> bool:
        if not self._stages:
            return False
        if isinstance(last := self._stages[-1], Pointwise) and not last.activation:
            self._stages[-1] = replace(last, activation=name)
            return True
        return self._add_stage(Pointwise(self._shape, False, name), lambda _: [])

    def _add_site(self, site: StackedSite, activation: Activation | None) -> bool:
        height, width, channels = self._shape
        like = self._x.new_zeros(()).requires_grad_(self._needs_grad).expand(len(self._x), channels, height, width)
        if not (self._stages and (found := site.one_kernel(like, activation))):
            return False
        plan, tables = found
        trained = tuple((len(each) * each.requires_grad, each.shape[1]) for each in tables())
        return self._add_stage(Pool(self._shape, plan, trained), lambda _: tables())
