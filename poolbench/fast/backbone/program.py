"""A recorded forward pass, or a part of one, in a form that runs again on other images.

Layers are called as modules, so their code runs as written. Only the code that joins them is replayed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from poolbench.fast.effects import Untraceable
from poolbench.network.recording import Call, ModuleCall, Recording, Value

_QUESTIONS = {
    *("__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "is_contiguous", "is_floating_point"),
    *("_set_grad_enabled", "_assert"),
}
"""Calls that return no tensor, and can be left out: what they said shows in the calls that follow."""


@dataclass(frozen=True)
class Slot:
    """A tensor that the pass computes. Slot 0 holds the images."""

    number: int


@dataclass(frozen=True)
class Stored:
    """A parameter or a buffer of the model."""

    path: str


@dataclass(frozen=True)
class PerImage:
    """A number that grows with the batch, as the first of `x.view(len(x), -1)` does."""

    factor: int
    offset: int


@dataclass(frozen=True)
class Instruction:
    target: str | Callable[..., Any]
    """The path of a module, or a function."""
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: tuple[int, ...]
    tracks_gradients: bool
    end: int
    """How many calls of the recording are done once it is."""

    @property
    def inputs(self) -> list[int]:
        return [each.number for each in _leaves(self.arguments) if isinstance(each, Slot)]


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def bind(self, model: nn.Module) -> Callable[[Sequence[Tensor], int], list[Tensor]]:
        """A function of the inputs and the number of images, which computes with this model's layers."""
        last_use = {slot: at for at, each in enumerate(self.instructions) for slot in (*each.outputs, *each.inputs)}
        steps = [
            (
                model.get_submodule(each.target) if isinstance(each.target, str) else each.target,
                each,
                [slot for slot, last in last_use.items() if last == at and slot not in self.outputs],
            )
            for at, each in enumerate(self.instructions)
        ]

        def run(inputs: Sequence[Tensor], images: int) -> list[Tensor]:
            slots = dict(zip(self.inputs, inputs, strict=True))

            def fetch(argument: Any) -> Any:
                match argument:
                    case Slot(number):
                        return slots[number]
                    case PerImage(factor, offset):
                        return factor * images + offset
                    case Stored(path):
                        owner, _, name = path.rpartition(".")
                        return getattr(model.get_submodule(owner), name)
                return argument

            for function, instruction, finished in steps:
                args, kwargs = map_aggregate(instruction.arguments, fetch)
                call = function if instruction.tracks_gradients else torch.no_grad()(function)
                result = call(*args, **kwargs)
                result = args[0] if function is Tensor.__setitem__ else result
                tensors = [result] if isinstance(result, Tensor) else filter(torch.is_tensor, tree_leaves(result))
                slots.update(zip(instruction.outputs, tensors, strict=True))
                for slot in finished:
                    del slots[slot]
            return [slots[slot] for slot in self.outputs]

        return run


def transcribe(
    model: nn.Module, recording: Recording, is_opened: Callable[[ModuleCall], bool]
) -> tuple[Program, dict[int, Value]]:
    """The whole pass, and what each slot held. `is_opened` picks the modules that are replayed call by call."""
    stored = {id(tensor): path for path, tensor in (*model.named_parameters(), *model.named_buffers())}
    slots, instructions = {recording.images: 0}, []

    def placeholder(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        if value in slots:
            return Slot(slots[value])
        if value.constant is None:
            raise Untraceable("it passes a tensor between layers in a way that a recording does not show")
        return Stored(stored[id(value.constant)]) if id(value.constant) in stored else value.constant

    for step in _steps(recording, is_opened):
        if isinstance(step, Call) and not step.outputs:
            if step.name not in _QUESTIONS:
                raise Untraceable(f"its forward calls {step.name} between layers")
            continue
        arguments = map_aggregate((step.args, step.kwargs), placeholder)
        outputs = tuple(slots.setdefault(value, len(slots)) for value in step.outputs)
        start, end = (step.index, step.index + 1) if isinstance(step, Call) else (step.start, step.stop)
        tracks = any(call.tracks_gradients for call in recording.calls[start:end])
        target = step.function if isinstance(step, Call) else step.path
        instructions.append(Instruction(target, arguments, outputs, tracks, end))
    program = Program(tuple(instructions), (0,), (placeholder(recording.result).number,))
    return program, {slot: value for value, slot in slots.items()}


def for_any_batch(programs: Mapping[int, Program]) -> Program:
    """From the programs of batches of n and n + 1 images, by that number."""
    (images, smaller), (_, larger) = sorted(programs.items())
    if [each.target for each in smaller.instructions] != [each.target for each in larger.instructions]:
        raise Untraceable("its forward takes another course for another batch")

    def merged(first: Instruction, second: Instruction) -> Instruction:
        others = iter(_leaves(second.arguments))

        def merge(one: Any) -> Any:
            other = next(others, None)
            if one is other or (not isinstance(one, Tensor) and one == other):
                return one
            if type(one) is type(other) is int:
                return PerImage(other - one, one - (other - one) * images)
            raise Untraceable("its forward hands a layer something that depends on the batch")

        return replace(first, arguments=map_aggregate(first.arguments, merge))

    return replace(smaller, instructions=tuple(map(merged, smaller.instructions, larger.instructions)))


def needed(instructions: Sequence[Instruction], slots: Collection[int]) -> list[Instruction]:
    """Those that the slots are computed from."""
    wanted, found = set(slots), []
    for instruction in reversed(instructions):
        if not wanted.isdisjoint(instruction.outputs):
            wanted.update(instruction.inputs)
            found.append(instruction)
    return found[::-1]


def _steps(recording: Recording, is_opened: Callable[[ModuleCall], bool]) -> list[Call | ModuleCall]:
    """The outermost modules that are not opened, and the calls between them."""
    steps, done = list[Call | ModuleCall](), 0
    for call in recording.module_calls:
        if done <= call.start < call.stop and not is_opened(call):
            steps += [*recording.calls[done : call.start], call]
            done = call.stop
    return [*steps, *recording.calls[done:]]


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves
