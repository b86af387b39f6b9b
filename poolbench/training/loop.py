"""The one training loop."""

import sys
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from poolbench.fast.buffered_model import Team
from poolbench.fast.cuda import capture
from poolbench.fast.cuda.interleave import interleave
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.results.outcome import Outcome
from poolbench.training import checkpoint
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, Entrant, SaveOptions, WorkerContext
from poolbench.training.scoring import score
from poolbench.training.trial_state import TrialState

_TALLY_STEPS = 64
_TURN_STEPS = 16
_Figures = dict[str, list[float]]


class Trained(NamedTuple):
    outcome: Outcome
    weights: bytes | None = None


def train(cohorts: Sequence[Cohort], keepings: Sequence[SaveOptions], context: WorkerContext) -> list[list[Trained]]:
    """Train and test the trials of some cohorts, side by side. No cohort's numbers depend on its company."""
    trainings = [_train(*pair, context, len(cohorts)) for pair in zip(cohorts, keepings, strict=True)]
    return interleave(trainings, context.device)


def _train(
    cohort: Cohort, keeping: SaveOptions, context: WorkerContext, company: int
) -> Generator[None, None, list[Trained]]:
    torch.set_num_threads(cohort.threads)
    feed = Batches(cohort.setting, cohort.data, cohort.seed, cohort.fold, context.device)
    members = [enlist(cohort, entrant, context.device, feed.dtype) for entrant in cohort.entrants]
    if keeping.checkpoint:
        checkpoint.restore(keeping.checkpoint, members, context.device)
    team, saved, epochs = None, time.monotonic(), cohort.setting.training.epochs

    while running := [member for member in members if member.is_running]:
        if team is None or team.members != running:
            team = _team(running, cohort, feed, context.device)
        epoch, started = len(running[0].course.history), time.monotonic()
        team.reseed(cohort.seed, cohort.fold, epoch)
        figures = yield from _epoch(team, feed, epoch, lambda done: context.tick(done / epochs))
        now = time.monotonic()
        for number, member in enumerate(running):
            member.course.seconds += (now - started) / len(running) / company
            member.end_epoch({name: values[number] for name, values in figures.items()})
        if keeping.checkpoint and (now - saved) + (now - started) >= keeping.checkpoint_seconds:
            checkpoint.save(keeping.checkpoint, members)
            saved = now

    outcomes: dict[TrialState, Outcome] = {}
    if finished := [member for member in members if not member.course.diverged]:
        tested = [member.restore_best() for member in finished]
        team = team if team and team.members == finished else Team(finished, cohort.stackable)
        team.reseed(cohort.seed, cohort.fold, "test")
        operators = [e.operator for e, member in zip(cohort.entrants, members, strict=True) if member in finished]
        for member, epoch, outcome in zip(finished, tested, score(team, operators, feed, cohort, context), strict=True):
            outcomes[member] = outcome.model_copy(update={"history": member.course.history, "tested_epoch": epoch})
    return [
        Trained(outcomes[member], checkpoint.weights_archive(member) if keeping.weights else None)
        if member in outcomes
        else Trained(_diverged(member))
        for member in members
    ]


def enlist(cohort: Cohort, entrant: Entrant, device: torch.device, dtype: torch.dtype) -> TrialState:
    network = assemble(NetworkSpec.of(cohort.setting, entrant.operator, cohort.data), cohort.seed)
    network.model.to(device, dtype)
    return TrialState(network, cohort.setting.training.model_copy(update={"learning_rate": entrant.learning_rate}))


def _team(members: list[TrialState], cohort: Cohort, feed: Batches, device: torch.device) -> Team:
    team = Team(members, cohort.stackable, cohort.compile)
    if cohort.capture and capture.can_capture(device):
        team.start_epoch(0)
        images, targets = next(feed.training(0))
        if len(images) == cohort.setting.training.batch_size and (reason := team.capture((images, targets))):
            names = ", ".join(sorted({entrant.operator.name for entrant in cohort.entrants}))
            print(f"The cohort of {names} runs without a CUDA graph: {reason}", file=sys.stderr)
    return team


def _epoch(team: Team, feed: Batches, epoch: int, tick: Callable[[float], None]) -> Generator[None, None, _Figures]:
    """Train for one epoch and validate. Returns each figure for each member."""
    team.start_epoch(epoch * feed.steps)
    totals, scores, targets = [], [], []
    for step, (images, target) in enumerate(feed.training(epoch), 1):
        if team.members[0].training.schedule == "one-cycle":
            team.set_rates((step - 0.5) / feed.steps)
        scores.append(team.step(images, target))
        targets.append(target)
        if step % _TALLY_STEPS == 0 or step == feed.steps:
            totals.append(_tally(torch.cat(scores, 1), torch.cat(targets).argmax(1)))
            scores, targets = [], []
        tick(epoch + step / feed.steps)
        if step % _TURN_STEPS == 0 or step == feed.steps:
            yield
    loss, accuracy = (torch.stack(totals).sum(0) / len(feed.parts.train)).tolist()
    figures = {"train_loss": loss, "train_accuracy": accuracy}
    if count := len(feed.parts.validation):
        held_out = team.predict(feed.evaluation(feed.parts.validation), lambda: tick(epoch + 1))
        loss, accuracy = (_tally(held_out, feed.labels[feed.parts.validation]) / count).tolist()
        figures |= {"validation_loss": loss, "validation_accuracy": accuracy}
    return figures


def _tally(scores: Tensor, labels: Tensor) -> Tensor:
    """2×M: the summed loss, and the number of right answers."""
    loss = -scores.gather(2, labels.expand(len(scores), -1)[..., None]).sum((1, 2), dtype=torch.float64)
    return torch.stack([loss, (scores.argmax(2) == labels).sum(1)])


def _diverged(member: TrialState) -> Outcome:
    history = member.course.history
    return Outcome(
        status="diverged", error=f"the loss became NaN or infinite in epoch {len(history) + 1}", history=history
    )
