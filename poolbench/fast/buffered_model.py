"""The members of a cohort that are still running, as one model with one training step."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from poolbench.fast.compilation import compiled
from poolbench.fast.cuda.capture import Step, Undo, capture
from poolbench.fast.cuda.obstacles import obstacle
from poolbench.fast.stacking.graph import Alone, Stack
from poolbench.fast.stacking.layers import precision
from poolbench.fast.stacking.optimizers import Optimizer
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.network.random_streams import OwnStream, seed_everything, stream
from poolbench.training.trial_state import TrialState


def log_probabilities(logits: Tensor) -> Tensor:
    if logits.shape[-1] == 1:  # a sigmoid is a softmax whose other logit is 0
        logits = torch.cat([torch.zeros_like(logits), logits], -1)
    return logits.log_softmax(-1)


class Team:
    def __init__(self, members: Sequence[TrialState], stackable: bool, compile: bool = False) -> None:
        self.members, self._training = list(members), members[0].training
        models = [member.network.model for member in members]
        like = next(models[0].parameters())
        layers, operators = zip(*(member.network.parameters() for member in members), strict=True)
        self._device = like.device
        self._replay: Step | None = None
        self._layers, own = ParameterBuffer(layers, like, channels_last=stackable), ParameterBuffer(operators, like)
        self._model: nn.Module = Stack(models, self._layers) if stackable else Alone(*models)
        self._fast = compiled(self._model, [member.network for member in members]) if compile else self._model
        self._leaves, self._gradients = map(list, zip(*(self._layers.leaves | own.leaves).values(), strict=True))
        states = [member.moments for member in members]
        # On a plateau each member cuts its rate by itself.
        plateau = self._training.schedule == "plateau"
        kinds = [member if plateau else member.training.learning_rate for member in members]
        self._optimizers = [
            Optimizer("layers", self._layers, self._training, self._training.weight_decay, states, kinds),
            Optimizer("operators", own, self._training, 0.0, states, kinds),
        ]
        l2 = self._training.l2
        self._penalty = (models[0].get_parameter(f"{l2.layer}.weight"), 2 * l2.weight) if l2 else None

    def start_epoch(self, steps_taken: int) -> None:
        self.set_training(True)
        for optimizer in self._optimizers:
            optimizer.set_steps(steps_taken)
        self.set_rates(0.5)

    def set_rates(self, share: float) -> None:
        """For the time when `share` of the epoch is done."""
        for optimizer in self._optimizers:
            optimizer.set_rates([member.learning_rate(share) for member in self.members])

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        """Update every member on one batch, without waiting for the device, and return the M×N×K log-probabilities.

        `targets` is N×K: each class's weight in each image's loss.
        """
        if len(images) != self._training.batch_size:  # a short last batch is not worth a compilation or a graph
            return self._update(self._model, images, targets)
        return self._replay(images, targets) if self._replay else self._update(self._fast, images, targets)

    def obstacle(self, images: Tensor, targets: Tensor) -> str | None:
        """Why a step cannot be captured as a graph, if it cannot. Finding out trains for two steps."""
        step = partial(self._update, self._model, images, targets)
        step()
        return obstacle(step, [member.network.model for member in self.members], self._device)

    def capture(self, batch: tuple[Tensor, Tensor]) -> str | None:
        """Make `step` replay a graph, or say why it cannot. This moves the random streams, and nothing else."""
        modules = [module for member in self.members for module in member.network.model.modules()]
        undo = Undo([each for optimizer in self._optimizers for each in optimizer.state], modules)

        def restart() -> None:
            undo()
            self.reseed("capture")

        if not (reason := self.obstacle(*batch)):
            sources = [each.source(self._device) for each in modules if isinstance(each, OwnStream)]
            self._replay = capture(partial(self._update, self._fast), batch, sources, restart)
        undo()
        return reason

    def reseed(self, *names: object) -> None:
        seed_everything(stream(*names, "layers"), self._device)
        for member in self.members:
            member.network.reseed(*names)

    def _update(self, model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
        scores = self.scores(images, model)
        loss = (scores * (targets / -len(images))).sum()  # one member's NaN here does not reach another's gradient
        torch._foreach_copy_(self._gradients, torch.autograd.grad(loss, self._leaves, materialize_grads=True))
        if self._penalty:
            table, (weight, grad) = self._layers, self._penalty
            table.column(table.gradients, weight).add_(table.column(table.values, weight), alpha=grad)
        for optimizer in self._optimizers:
            optimizer.step()
        return scores.detach()

    @torch.no_grad()
    def predict(self, batches: Iterable[Tensor], tick: Callable[[], None] = lambda: None) -> Tensor:
        """M×N×K log-probabilities. `tick` is called before each batch, as a sign of life."""
        self.set_training(False)
        scores = []
        for images in batches:
            tick()
            scores.append(self.scores(images))
        return torch.cat(scores, 1)

    def scores(self, images: Tensor, model: nn.Module | None = None) -> Tensor:
        with precision(images, mixed=self._training.precision == "mixed"):
            logits: Tensor = (self._model if model is None else model)(images)
        return log_probabilities(logits.to(images.dtype))

    def set_training(self, training: bool) -> None:
        for model in (self._model, *(member.network.model for member in self.members)):
            model.train(training)
