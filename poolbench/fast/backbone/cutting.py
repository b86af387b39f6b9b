"""Cuts a network in two: the front, which is a fixed function of each image, and the tail, which trains."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from poolbench.fast.backbone.program import Instruction, Program, for_any_batch, needed, transcribe
from poolbench.fast.effects import Untraceable
from poolbench.files import digest
from poolbench.network.assembly import Network
from poolbench.network.recording import Call, ModuleCall, Recording, Value, record
from poolbench.network.rerouting import Rerouted, RoutedSite

NOTHING_FROZEN = "nothing before its first swapped site is frozen"
_IMAGES = 2
"""The network is recorded on this many images, and on one more."""


class Feature(NamedTuple):
    """A tensor that the front hands to the tail."""

    shape: tuple[int, ...]
    """For one image."""
    batch_axis: int


@dataclass(frozen=True)
class Cut:
    front: Program
    tails: Mapping[bool, Program]
    """For training and for evaluation."""
    features: tuple[Feature, ...]
    multiply_adds: int
    """In the front, for one image."""
    draws: bool
    """A recorded pass drew a random number."""

    @property
    def values(self) -> int:
        """In one image's features."""
        return sum(math.prod(feature.shape) for feature in self.features)

    def signature(self, network: Network) -> str:
        """Equal for cuts whose fronts compute the same features."""
        targets, frozen = [each.target for each in self.front.instructions], network.frozen()
        layers = [network.model.get_submodule(target) for target in targets if isinstance(target, str)]
        tensors = [weight for weight in network.model.parameters() if weight in frozen]
        content = hashlib.sha256()
        for tensor in (*tensors, *(buffer for layer in layers for buffer in layer.buffers())):
            content.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
        names = [getattr(target, "__name__", target) for target in targets]
        return digest([names, self.front.outputs, self.features, content.hexdigest()])


def cut_network(network: Network, images: torch.Tensor) -> Cut:
    """The network is used up: it runs in training mode. `images` are three. Raises `Untraceable` if it has no cut."""
    model, programs, values, multiply_adds = network.model, {}, {}, []
    draws = False
    for count in (_IMAGES, _IMAGES + 1):
        recordings = {}
        for training in (False, True):
            model.train(training)
            recordings[training] = record(model, images[:count].clone(), with_gradients=True)
        fixed = _fixed_calls(network, recordings[True], recordings[False])
        for training, recording in recordings.items():
            draws |= any(call.draws for call in recording.calls)
            opened = _opened(network, recording, fixed)
            programs[training, count], values[training, count] = transcribe(model, recording, opened.__contains__)
        if count == _IMAGES:
            length = sum(each.end <= fixed for each in programs[False, count].instructions)
            multiply_adds = [_multiply_adds(call) // count for call in recordings[False].calls[:fixed]]
    whole = {
        training: for_any_batch({count: programs[training, count] for count in (_IMAGES, _IMAGES + 1)})
        for training in (False, True)
    }
    for at in range(length, 0, -1):  # the latest place at which every tensor is one image's own
        front = whole[False].instructions[:at]
        made = {0, *(slot for each in front for slot in each.outputs)}
        crossing = sorted(made & _used(program.instructions[at:] for program in whole.values()))
        slots = [slot for slot in crossing if values[False, _IMAGES][slot].from_images]
        features = [_feature(values[False, _IMAGES][slot], values[False, _IMAGES + 1][slot]) for slot in slots]
        if not (work := sum(multiply_adds[: front[-1].end])):
            break
        constants = needed(front, set(crossing) - set(slots))
        if slots and all(features) and 0 not in _used([constants]):
            tails = {
                training: Program((*constants, *program.instructions[at:]), tuple(slots), program.outputs)
                for training, program in whole.items()
            }
            return Cut(Program(front, (0,), tuple(slots)), tails, tuple(filter(None, features)), work, draws)
    raise Untraceable(NOTHING_FROZEN)


def _fixed_calls(network: Network, training: Recording, evaluating: Recording) -> int:
    """How many calls come before the first that trains, draws, depends on the mode or belongs to a swapped site."""
    swapped = {network.sites()[swap.site] for swap in network.swaps}
    first_site = min(
        call.start
        for call in evaluating.module_calls
        if (call.module.site if isinstance(call.module, RoutedSite) else call.module) in swapped
    )
    for one, other in zip(training.calls[:first_site], evaluating.calls, strict=False):
        trains = one.outputs and any(
            value.constant is not None and value.constant.requires_grad for value in one.inputs
        )
        if trains or one.draws or other.draws or _outline(one) != _outline(other):
            return one.index
    return first_site


def _outline(call: Call) -> str:
    def shape_of(argument: Any) -> Any:
        return argument.shape if isinstance(argument, Value) else argument

    return repr((call.name, map_aggregate((call.args, call.kwargs), shape_of)))


def _opened(network: Network, recording: Recording, fixed: int) -> set[ModuleCall]:
    """The modules that lie on both sides of the cut, that hold the first site, or in which a call is intercepted."""
    model, first_site = network.model, network.sites()[network.swaps[0].site]
    callers = model.callers() if isinstance(model, Rerouted) else set()
    intercepted = [call for call in recording.module_calls if call.module in callers]
    return {
        call
        for call in recording.module_calls
        if call.module is model
        or (call.start < fixed < call.stop and any(call.module.children()))
        or (call.module is not first_site and first_site in call.module.modules())
        or any(call.start <= inner.start and inner.stop <= call.stop for inner in intercepted)
        if not isinstance(
            call.module, RoutedSite
        )  # it spans the same calls as the pooling module that it stands in for
    }


def _used(parts: Iterable[Sequence[Instruction]]) -> set[int]:
    return {slot for instructions in parts for each in instructions for slot in each.inputs}


def _feature(smaller: Value, larger: Value) -> Feature | None:
    """None unless just one axis counts the images."""
    axes = [axis for axis, sizes in enumerate(zip(smaller.shape, larger.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(axes) != 1 or smaller.shape[axes[0]] != _IMAGES or not smaller.dtype.is_floating_point:
        return None
    return Feature(smaller.shape[: axes[0]] + smaller.shape[axes[0] + 1 :], axes[0])


def _multiply_adds(call: Call) -> int:
    if call.name not in ("conv1d", "conv2d", "linear"):
        return 0
    return math.prod(call.outputs[0].shape) * math.prod(call.inputs[1].shape[1:])
