"""Stages that pass each chunk of images on before the next is begun. Only the maps that are needed later are whole."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.fast.fusion import moments
from poolbench.fast.fusion.pointwise import Pointwise
from poolbench.fast.kernels import routines
from poolbench.fast.kernels.pooling import empty_map
from poolbench.fast.kernels.routines import Groups
from poolbench.fast.kernels.stage import Shape, Stage

_Stages = tuple[Stage, ...]


class Chain:
    """Takes and gives N×C×H×W maps. With `with_moments`, it also gives its result's mean and variance, as 2×C."""

    def __init__(
        self, shape: Shape, stages: Sequence[Stage], with_moments: bool = False, places: Mapping[int, Tensor] = {}
    ) -> None:
        """`places` gives, for some stages by number, the memory into which the filters' gradient is to be written."""
        self.stages, self.with_moments, self._places = tuple(stages), with_moments, places
        self.shapes = [shape, *(stage.output for stage in stages)]
        """Map i lies before stage i."""
        read = {place + (stage.reads == "output") for place, stage in enumerate(stages) if stage.reads}
        self.whole = (read - {1} if _starts_cheaply(self.stages) else read) | ({len(stages)} if with_moments else set())
        """The maps that last until the backward pass."""

    def __call__(self, x: Tensor, weights: Groups) -> tuple[Tensor, Tensor | None]:
        x, flat = x.contiguous(memory_format=torch.channels_last), [each for own in weights for each in own]
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *flat)):
            y, found = _Function.apply(self, [len(own) for own in weights], x, *flat)
            return y, found
        return self.forward(x, weights, trains=False)[:2]

    def forward(self, x: Tensor, weights: Groups, trains: bool) -> tuple[Tensor, Tensor | None, Groups]:
        """The result, its moments, and all that `backward` needs."""
        images, (height, width, channels) = len(x), self.shapes[-1]
        y = empty_map(x, images, channels, height, width) if self.stages else x
        between = [
            x.new_empty(images if trains and place in self.whole else 0, *self.shapes[place])
            for place in range(1, len(self.stages))
        ]
        maps = [x.permute(0, 2, 3, 1), *between, y.permute(0, 2, 3, 1)][: len(self.shapes)]
        kept = [[x.new_empty(images, *shape) for shape in stage.kept(trains)] for stage in self.stages]
        sums = [x.new_empty(images, *moments.sums_shape(self.shapes[-1]))] if self.with_moments else []
        routines.run(_forward, [sums, maps, *weights, *kept], self.stages)
        if len(self.stages) not in self.whole:  # the next layer may then change the result in place
            maps[-1] = x.new_empty(0, *self.shapes[-1])
        return y, moments.from_sums(sums[0], self.shapes[-1]) if sums else None, [maps, *weights, *kept]

    def backward(self, saved: Groups, dy: Tensor, table: Sequence[Tensor], needs_dx: bool) -> list[Tensor | None]:
        """The gradients of the input and of each weight. `table` is from `moments.gradient_table`, if there is one."""
        images, (height, width, channels), weights = len(dy), self.shapes[0], saved[1 : 1 + len(self.stages)]
        dx = empty_map(dy, images if needs_dx else 0, channels, height, width)
        ends = [dx.permute(0, 2, 3, 1), dy.permute(0, 2, 3, 1).contiguous()]
        sums = [[dy.new_empty(images, *shape) for shape in stage.sums()] for stage in self.stages]
        gradients = [
            [self._places[number] if number in self._places else dy.new_empty(weight.shape) for weight in filters]
            for number, filters in enumerate(
                own[: len(own) - len(terms)] for own, terms in zip(weights, sums, strict=True)
            )
        ]
        routines.run(_backward, [table, ends, *saved, *gradients, *sums], self.stages)
        found: list[Tensor | None] = [dx if needs_dx else None]
        for own, direct, terms in zip(weights, gradients, sums, strict=True):
            summed = zip(own[len(direct) :], terms, strict=True)
            found += [*direct, *(each.view(-1, *w.shape).sum(0) if each.numel() else None for w, each in summed)]
        return found


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, chain: Chain, counts: list[int], x: Tensor, *weights: Tensor) -> tuple[Tensor, Any]:
        y, found, saved = chain.forward(x, _grouped(weights, counts), trains=True)
        context.chain, context.counts = chain, list(map(len, saved))
        context.save_for_backward(found, *(each for group in saved for each in group))
        return y, found

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor, moments_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (found, *saved), count = context.saved_tensors, dy.numel() // dy.shape[1]
        table = [] if moments_gradient is None else [moments.gradient_table(found, moments_gradient, count)]
        groups = _grouped(saved, context.counts)
        return None, None, *context.chain.backward(groups, dy, table, context.needs_input_grad[2])


def _grouped(tensors: Sequence[Tensor], counts: Sequence[int]) -> Groups:
    rest = iter(tensors)
    return [[next(rest) for _ in range(count)] for count in counts]


def _starts_cheaply(stages: _Stages) -> bool:
    """Whether the first stage's result is computed again for the second's backward pass, and so need not be stored."""
    return len(stages) > 1 and isinstance(stages[0], Pointwise) and stages[1].reads == "input"


class _Chunks:
    """Gives each map's part for a chunk of the images. A map without images stands for one that holds only a chunk."""

    def __init__(self, stages: _Stages, images: int) -> None:
        self._images = images
        # The size does not depend on the batch, so that scratch memory has one layout, and one set of kernels.
        leading = [stage for stage in stages if not isinstance(stage, Pointwise)] or stages
        self.size = leading[0].chunk if leading else images
        self._scratch: dict[Tensor, Tensor] = {}

    def part(self, tensor: Tensor, images: slice) -> Tensor:
        if len(tensor):
            return tensor[images]
        if tensor not in self._scratch:
            self._scratch[tensor] = tensor.new_empty(self.size, *tensor.shape[1:])
        return self._scratch[tensor][: len(range(self._images)[images])]


def _forward(groups: Groups, stages: _Stages) -> None:
    sums, maps, *others = groups
    weights, kept, x = others[: len(stages)], others[len(stages) :], maps[0]
    chunks = _Chunks(stages, len(x))
    with ExitStack() as stack:
        passes = [stack.enter_context(s.forward(w, chunks.size, x)) for s, w in zip(stages, weights, strict=True)]

        def body(images: slice) -> None:
            parts = [chunks.part(each, images) for each in maps]
            for place, apply in enumerate(passes):
                apply(parts[place], parts[place + 1], [each[images] for each in kept[place]])
            if sums:
                moments.add_up(parts[-1], sums[0][images])

        routines.in_chunks(body, len(x), chunks.size, [each for own in (sums, maps, *kept) for each in own])


def _backward(groups: Groups, stages: _Stages) -> None:
    table, (dx, dy), maps, *others = groups
    weights, kept, gradients, sums = (others[number * len(stages) :][: len(stages)] for number in range(4))
    chunks, last = _Chunks(stages, len(dy)), len(stages)
    # The gradient of each map. With moments, the last map's has a part that comes through them.
    map_gradients = [dx, *(each.new_empty(0, *each.shape[1:]) for each in maps[1:])]
    if not table:
        map_gradients[last] = dy
    with ExitStack() as stack:
        passes = [
            stack.enter_context(stage.backward(weights[place], gradients[place], chunks.size, dy, place + len(dx) > 0))
            for place, stage in enumerate(stages)
        ]
        again = _starts_cheaply(stages) and stack.enter_context(stages[0].forward(weights[0], chunks.size, dy))

        def body(images: slice) -> None:
            parts, gradient_parts = ([chunks.part(each, images) for each in own] for own in (maps, map_gradients))
            if table:
                moments.add_gradient(parts[last], dy[images], table[0], gradient_parts[last])
            if again:
                again(parts[0], parts[1], [])
            for place in reversed(range(last)):
                passes[place](
                    parts[place + (stages[place].reads == "output")],
                    gradient_parts[place + 1],
                    gradient_parts[place] if place or len(dx) else None,
                    [each[images] for each in kept[place]],
                    [each[images] for each in sums[place]],
                )

        routines.in_chunks(body, len(dy), chunks.size, [t for own in ((dx, dy), maps, *kept, *sums) for t in own])
