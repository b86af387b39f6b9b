"""Pools a whole map by the ranks of its values, on a CPU, where there are too many values to unroll a formula.

Each value becomes a key that holds its order above its place, so that one sorting network gives both, for a whole
register of channels at a time. The keys are laid out as positive doubles, whose minimum and maximum every CPU has.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from poolbench.fast.kernels import launching, routines
from poolbench.fast.kernels.machine_code import INDEX, begin, finish, loop, prefetch, read, register_bytes

MOST_VALUES = 1024

_GROUP = 8
_PLACE_BITS = 16
_LAST_PLACE = 2**_PLACE_BITS - 1
_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)


class RankWeights(NamedTuple):
    """A window's result is Σ weight·value over its values in descending order."""

    usual: tuple[float, ...]
    reached: tuple[float, ...]
    """Those for a window whose value of rank `needed` is at least `threshold`."""
    needed: int = 1
    threshold: float = math.inf


class _Head(NamedTuple):
    """The numbers that a kernel reads from its table."""

    values: Any
    channels: Any
    first_rank: Any
    stop_rank: Any
    """Only the ranks from the first up to this one have a weight."""
    needed_rank: Any
    threshold: Any
    x_image: Any
    x_place: Any
    y_image: Any
    y_place: Any
    grads_image: Any
    grads_place: Any
    """The last six are strides."""


def weights_of(reduce: Callable[[Tensor], Tensor], values: int) -> tuple[float, ...]:
    """The weights of a reduction that is such a sum: its gradient on a window that is in order."""
    window = torch.arange(values, 0, -1, dtype=torch.float32).view(1, 1, 1, 1, -1).requires_grad_()
    return tuple(torch.autograd.grad(reduce(window).sum(), window)[0].flatten().tolist())


def pool_sorted(x: Tensor, y: Tensor, grads: Tensor, weights: RankWeights) -> None:
    """From N×H×W×C to N×1×1×C. `grads` is for each value's derivative, and may be empty."""
    (images, height, width, channels), lanes = x.shape, min(register_bytes() // 4, 2 ** (x.shape[3].bit_length() - 1))
    if x.dtype != torch.float32 or height * width != len(weights.usual) or height * width > MOST_VALUES:
        raise ValueError("the weights do not fit the map")
    # Rows that do not follow each other, as those of a cropped map, are copied.
    maps = [x.reshape(images, -1, channels), y.view(images, 1, channels)]
    maps += [grads.view(images, -1, channels)] if grads.numel() else []
    table = _table(weights, channels, tuple(stride for each in maps for stride in each.stride()[:2]))
    routines.call(_built(2 ** (height * width - 1).bit_length(), lanes, len(maps) > 2), images, (table, *maps))


def _passes(size: int) -> Iterator[tuple[list[int], list[int]]]:
    """A bitonic sort of `size` keys, a power of two. Each step compares every place with that place XOR a mask.

    The steps come in passes, each with its masks and with the eight or fewer places that they link to place 0.
    A pass keeps such a group in registers.
    """
    masks, group = list[int](), {0}
    for level in range(1, size.bit_length()):
        for mask in (2**level - 1, *(2**bit for bit in reversed(range(level - 1)))):
            if mask not in group and len(group) == _GROUP:
                yield masks, sorted(group)
                masks, group = [], {0}
            masks, group = [*masks, mask], group | {place ^ mask for place in group}
    yield masks, sorted(group)


@cache
def _table(weights: RankWeights, channels: int, strides: tuple[int, ...]) -> NDArray[np.int64]:
    """The fields of `_Head`, then each rank's two weights."""
    by_rank = np.array([weights.usual, weights.reached], np.float32).T.copy()
    used, threshold = np.flatnonzero(by_rank.any(1)), int(np.float32(weights.threshold).view(np.int32))
    head = [len(by_rank), channels, used[0], used[-1] + 1, weights.needed - 1, threshold, *strides, 0, 0]
    return np.concatenate([head[: len(_Head._fields)], by_rank.view(np.int64).ravel()], dtype=np.int64)


@cache
def _built(size: int, lanes: int, has_grads: bool) -> Any:
    with launching.kernel_errors():
        return finish(_Writer(size, lanes, has_grads).code)


class _Writer:
    """Writes `kernel(first image, image after the last, table, x, y, grads)`."""

    def __init__(self, size: int, lanes: int, has_grads: bool) -> None:
        code, (first, stop, table, *maps) = begin(3 + has_grads)
        self.code, self.size, self.lanes = code, size, lanes
        self.floats, self.words, self.longs = (ir.VectorType(kind, lanes) for kind in (_FLOAT, _WORD, INDEX))
        self.head = head = _Head(*(read(code, table, INDEX(place)) for place in range(len(_Head._fields))))
        self.keys, self.shares = self._room(self.longs), self._room(self.floats)
        with loop(code, INDEX(0), INDEX(size)) as place:  # the keys past the values are the least, and so stay there
            code.store(self.longs(None), self._at(self.keys, place, self.longs), align=1)
        with loop(code, first, stop) as image, loop(code, INDEX(0), head.channels, lanes) as channel:
            last = code.sub(head.channels, INDEX(lanes))  # the last vector overlaps the one before
            channel = code.select(code.icmp_signed("<", channel, last), channel, last)
            x, y, *grads = (
                self._at(each, code.add(code.mul(image, stride), channel), _FLOAT)
                for each, stride in zip(maps, (head.x_image, head.y_image, head.grads_image), strict=False)
            )
            self._make_keys(x)
            for masks, group in _passes(size):
                self._sort_groups(masks, group)
            threshold = self._splat(code.bitcast(code.trunc(head.threshold, _WORD), _FLOAT))
            reached = code.fcmp_ordered(">=", self._ranked(head.needed_rank)[0], threshold)
            code.store(self._weigh(self._at(table, INDEX(len(head)), INDEX), reached, has_grads), y, align=1)
            for target in grads:
                with loop(code, INDEX(0), head.values) as place:
                    share = code.load(self._at(self.shares, place, self.floats), align=1, typ=self.floats)
                    code.store(share, self._row(target, place, head.grads_place), align=1)

    def _make_keys(self, x: Any) -> None:
        """As in torch's sort, NaN is largest and −0 equals 0. Among equal values the first gets the largest key."""
        code = self.code
        with loop(code, INDEX(0), self.head.values) as place:
            value = code.load(self._row(x, place, self.head.x_place), align=1, typ=self.floats)
            bits = code.bitcast(code.fadd(value, self.floats(None)), self.words)
            order = code.xor(bits, code.or_(code.ashr(bits, self._words(31)), self._words(-(2**31))))
            order = code.select(code.fcmp_ordered("==", value, value), order, self._words(-1))
            rest = self._splat(code.sub(INDEX(2**62 + _LAST_PLACE), place))
            key = code.or_(code.shl(code.zext(order, self.longs), self.longs([_PLACE_BITS] * self.lanes)), rest)
            code.store(key, self._at(self.keys, place, self.longs), align=1)
            code.store(self.floats(None), self._at(self.shares, place, self.floats), align=1)

    def _sort_groups(self, masks: list[int], group: list[int]) -> None:
        """One pass. The groups are counted by the bits that are not the highest of any of their places."""
        code, taken = self.code, sorted({place.bit_length() - 1 for place in group if place})
        doubles = ir.VectorType(ir.DoubleType(), min(register_bytes() // 8, self.lanes))
        with loop(code, INDEX(0), INDEX(self.size // len(group))) as base:
            for bit in taken:
                base = code.add(base, code.and_(base, INDEX(-(2**bit))))
            with (
                code.if_then(code.icmp_signed("<", base, self.head.values)),
                loop(code, INDEX(0), INDEX(self.lanes), doubles.count) as lane,
            ):
                start = self._at(self.keys, lane, INDEX)
                addresses = {place: self._at(start, code.xor(base, INDEX(place)), self.longs) for place in group}
                keys = {place: code.load(address, align=1, typ=doubles) for place, address in addresses.items()}
                for early, late in ((place, place ^ mask) for mask in masks for place in group if place < place ^ mask):
                    a, b = keys[early], keys[late]
                    keys[early], keys[late] = (code.select(code.fcmp_ordered(test, a, b), a, b) for test in "><")
                for place, address in addresses.items():
                    code.store(keys[place], address, align=1)

    def _ranked(self, rank: Any) -> tuple[Any, Any]:
        """The values of a rank, and the address of their keys."""
        code, address = self.code, self._at(self.keys, rank, self.longs)
        key = code.load(address, align=1, typ=self.longs)
        order = code.trunc(code.lshr(key, self.longs([_PLACE_BITS] * self.lanes)), self.words)
        flips = code.or_(code.ashr(code.not_(order), self._words(31)), self._words(-(2**31)))
        return code.bitcast(code.xor(order, flips), self.floats), address

    def _weigh(self, by_rank: Any, reached: Any, has_grads: bool) -> Any:
        """The weighted sum. Each value's weight also goes to its own place in `shares`."""
        code, totals = self.code, [self.floats(None)]
        with loop(code, self.head.first_rank, self.head.stop_rank, 1, totals) as rank:
            both = self._at(by_rank, rank, INDEX)
            usual, other = (self._splat(code.load(self._at(both, INDEX(n), _FLOAT), typ=_FLOAT)) for n in range(2))
            share, (value, keys) = code.select(reached, other, usual), self._ranked(rank)
            # A value with no share is masked, so that an infinite one does not give NaN.
            value = code.select(code.fcmp_ordered("==", share, self.floats(None)), self.floats(None), value)
            totals[0] = code.fadd(totals[0], code.fmul(share, value))
            for lane in range(self.lanes if has_grads else 0):
                place = code.and_(code.not_(read(code, keys, INDEX(lane))), INDEX(_LAST_PLACE))
                address = self._at(self._at(self.shares, place, self.floats), INDEX(lane), _FLOAT)
                code.store(code.extract_element(share, INDEX(lane)), address)
        return totals[0]

    def _row(self, channels: Any, place: Any, stride: Any) -> Any:
        """The address of these channels at a place. Places lie too far apart for the CPU to fetch ahead by itself."""
        address = self._at(channels, self.code.mul(place, stride), _FLOAT)
        prefetch(self.code, self._at(address, INDEX(2 * self.lanes), _FLOAT))
        return address

    def _room(self, kind: Any) -> Any:
        """For a vector of each value. The pointer has no type, since keys are read as integers and as doubles."""
        address = self.code.ptrtoint(self.code.alloca(kind, self.size), INDEX)
        return self.code.inttoptr(address, ir.PointerType())

    def _at(self, address: Any, offset: Any, kind: Any) -> Any:
        return self.code.gep(address, [offset], source_etype=kind)

    def _words(self, number: int) -> Any:
        return self.words([number] * self.lanes)

    def _splat(self, value: Any) -> Any:
        kind = ir.VectorType(value.type, self.lanes)
        return self.code.shuffle_vector(
            self.code.insert_element(kind(None), value, INDEX(0)), kind(None), self.words(None)
        )
