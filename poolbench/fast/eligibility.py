"""Finds, before any training, which fast paths a network's code rules out."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from poolbench.errors import describe_briefly
from poolbench.fast.audit import STRIKES, Audit
from poolbench.fast.backbone.cutting import NOTHING_FROZEN
from poolbench.fast.backbone.front import front_for
from poolbench.fast.buffered_model import BufferedModel
from poolbench.fast.cuda.obstacles import obstacle
from poolbench.fast.effects import Untraceable, hook_in, keeps_state
from poolbench.fast.paths import BACKBONE, BUFFERED_PATHS, CONVOLUTIONS, GRAPH, PATHS, STACKING, PathFailure
from poolbench.network.assembly import NetworkSpec
from poolbench.network.python_state import Snapshot
from poolbench.network.random_streams import CPU, generator
from poolbench.recipe.sections import Training
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

_IMAGES = 3
"""In each trial batch. Every cohort is audited again at its real batch size."""
_TRAINING = Training(optimizer="sgd", learning_rate=1e-4, backbone_learning_rate=1e-4, momentum=0, batch_size=_IMAGES)


class FrontInfo(NamedTuple):
    signature: str
    """Equal for networks whose frozen parts give the same features."""
    values: int
    """In one image's features."""
    multiply_adds: int
    """For one image."""


class Eligibility(NamedTuple):
    ruled_out: dict[str, str]
    """The reason for each path."""
    has_shared_state: bool = False
    """Training one network changes something that another network can see."""
    front: FrontInfo | None = None


def examine(spec: NetworkSpec, for_gpu: bool, is_large: bool = False) -> Eligibility:
    """On the CPU. With `for_gpu`, also look for what would keep a step from being a CUDA graph.

    A network that `is_large` trains alone, so it is only tried as a stack of one. Its cohort's audit does the rest.
    """
    source = generator("eligibility")
    batches = [
        (torch.rand(_IMAGES, *spec.shape, generator=source), torch.rand(_IMAGES, spec.classes, generator=source))
        for _ in range(STRIKES + 1)
    ]
    bystander = TrialState(spec, _TRAINING, 0, CPU)
    untouched = _snapshot(bystander)
    buffers = {name: buffer.clone() for name, buffer in bystander.network.model.named_buffers()}
    trial = TrialState(spec, _TRAINING, 0, CPU)
    model, places = PlainModel(trial), [weight.data_ptr() for weight in trial.network.model.parameters()]
    fresh = _snapshot(trial)
    try:
        _exercise(model, batches[0])
        used, warmed = _snapshot(trial), _snapshot(bystander)
        _exercise(model, batches[1])
    except Exception as error:  # the real training will show whether this is more than a dislike of the trial batch
        return Eligibility(
            dict.fromkeys(PATHS, f"on a trial batch of {_IMAGES} images it raised {describe_briefly(error)}")
        )
    # A cache in a global fills once. Anything else that the bystander sees change is state that trials would share.
    if shared := warmed.changed_since(untouched, but_new_keys=True) or _snapshot(bystander).changed_since(warmed):
        return Eligibility(dict.fromkeys(PATHS, keeps_state(shared)), has_shared_state=True)
    if shared_tensor := _shared_tensor(trial, bystander, buffers):
        return Eligibility(
            dict.fromkeys(PATHS, f"every copy of it has the same {shared_tensor}"), has_shared_state=True
        )
    caches = set(warmed.changed_since(untouched))
    first_changes = [path for path in used.changed_since(fresh) if path not in caches]
    if own := first_changes or _snapshot(trial).changed_since(used):
        return Eligibility(dict.fromkeys(PATHS, keeps_state(own)))
    if isinstance(front := _front(trial), FrontInfo):
        return Eligibility({}, front=front)
    ruled_out = {BACKBONE: front}
    if reason := hook_in(trial.network.model) or _unusual_weight(model, places):
        return Eligibility(ruled_out | dict.fromkeys(BUFFERED_PATHS, reason))
    if for_gpu:
        model.set_training(True)
        if reason := obstacle(partial(model.backward, *batches[0]), CPU):
            ruled_out[GRAPH] = reason
    if reason := _stacking_problem([trial] if is_large else [trial, bystander], batches):
        ruled_out |= dict.fromkeys([STACKING, CONVOLUTIONS], reason)
    return Eligibility(ruled_out)


def _snapshot(trial: TrialState) -> Snapshot:
    return Snapshot(model=trial.network.model, architecture=trial.spec.architecture, operator=trial.spec.operator)


def _shared_tensor(trial: TrialState, bystander: TrialState, buffers: dict[str, Tensor]) -> str | None:
    """A weight or buffer that training one network changes in another, as when a layer is a default argument.

    `buffers` holds the bystander's from before the trial's steps.
    """
    own = {each.data_ptr() for each in trial.network.tensors().values() if each.numel()}
    model = bystander.network.model
    changing: list[tuple[str, Tensor]] = [
        (name, weight) for name, weight in model.named_parameters() if weight.requires_grad
    ]
    changing += [(name, each) for name, each in model.named_buffers() if not torch.equal(each, buffers.get(name, each))]
    return next((name for name, tensor in changing if tensor.data_ptr() in own), None)


def _exercise(model: PlainModel, batch: tuple[Tensor, Tensor]) -> None:
    """Do with the network all that the training loop does, but for updating its weights."""
    model.set_training(True)
    model.backward(*batch)
    model.predict([batch[0]])


def _unusual_weight(model: PlainModel, places: list[int]) -> str | None:
    """Why the weights cannot be updated as rows of one buffer. `places` are their addresses before any step."""
    for (name, weight), place in zip(model.module.named_parameters(), places, strict=True):
        if weight.requires_grad and weight.grad is None:
            return f"{name} gets no gradient"
        if weight.data_ptr() != place:
            return f"its forward replaces the values of {name}"
    storages = [weight.untyped_storage().data_ptr() for weight in model.module.parameters()]
    return "its weights share memory" if len(set(storages)) < len(storages) else None


def _front(trial: TrialState) -> FrontInfo | str:
    """The frozen part that trials can share, or why they cannot."""
    if not trial.network.frozen():
        return NOTHING_FROZEN
    try:
        cut = hook_in(trial.network.model) or front_for(trial).cut
    except Untraceable as refusal:
        return str(refusal)
    except Exception as error:  # whatever a replay makes of users' code, that code can still run whole
        return f"cut in two, it raised {describe_briefly(error)}"
    return cut if isinstance(cut, str) else FrontInfo(cut.signature(trial.network), cut.values, cut.multiply_adds)


def _stacking_problem(trials: list[TrialState], batches: list[tuple[Tensor, Tensor]]) -> str | None:
    try:
        model = BufferedModel(trials, [STACKING])
        if len(trials) == 1:
            model.set_training(True)
            model.scores(batches[0][0])
            model.predict([batches[0][0]])
            return None
        audit = Audit(model)
        model.start_epoch(0)
        audit.admit(batches, steps=2)
        audit.admit_evaluation(images for images, _ in batches)
    except (Untraceable, PathFailure) as refusal:
        return str(refusal)
    except Exception as error:  # whatever tracing makes of a plugin's code, that code can still train alone
        return f"stacked, it raised {describe_briefly(error)}"
    return None
