"""A cohort as one model, whose weights lie in one buffer. Its step can be stacked, compiled and captured."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from poolbench.fast.audit import undone
from poolbench.fast.compilation import compiled
from poolbench.fast.cuda.capture import CapturedStep
from poolbench.fast.cuda.obstacles import obstacle
from poolbench.fast.kernel_model import kernel_use, use_kernels
from poolbench.fast.paths import BUFFERED_PATHS, COMPILE, CONVOLUTIONS, GRAPH, KERNELS, STACKING, FastModel, PathFailure
from poolbench.fast.stacking.graph import Stack
from poolbench.fast.stacking.optimizers import BufferOptimizer
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.training.cohort_model import cross_entropy
from poolbench.training.trial_state import TrialState


class BufferedModel(FastModel):
    """Takes the given paths. Without stacking there is one trial, and its module runs as it was written."""

    def __init__(self, trials: Sequence[TrialState], paths: Collection[str]) -> None:
        super().__init__(trials)
        self._paths, training = paths, self.training
        models = [trial.network.model for trial in trials]
        layers, operators = zip(*(trial.network.parameters() for trial in trials), strict=True)
        like = next(models[0].parameters())
        slower = trials[0].network.backbone() if trials[0].backbone_share != 1 else set()
        assert not (slower and STACKING in paths)
        self._backbone = ParameterBuffer([[each for each in row if each in slower] for row in layers], like)
        layers = tuple([each for each in row if each not in slower] for row in layers)
        self._layers = ParameterBuffer(layers, like, channels_last=STACKING in paths)
        self._operators = ParameterBuffer(operators, like)
        self._module: nn.Module
        if STACKING in paths:
            self._module = Stack(models, self._layers, KERNELS in paths, CONVOLUTIONS in paths, training.batch_size)
        else:
            self._module = _AsWritten(*models)
            if KERNELS in paths:
                use_kernels(trials[0].network)
        self._compiled = compiled(self._module, trials) if COMPILE in paths else self._module
        self._captured: CapturedStep | None = None
        pairs = (self._backbone.leaves | self._layers.leaves | self._operators.leaves).values()
        self._leaves, self._leaf_gradients = [leaf for leaf, _ in pairs], [gradient for _, gradient in pairs]
        self._penalised = trials[0].network.layers.get_parameter(f"{training.l2.layer}.weight") if training.l2 else None

    @cached_property
    def _optimizers(self) -> list[BufferOptimizer]:
        """Made when training starts, since their state is twice the size of the weights."""
        return [
            BufferOptimizer("<backbone>", self._backbone, self.trials, self.training.weight_decay),
            BufferOptimizer("<layers>", self._layers, self.trials, self.training.weight_decay),
            BufferOptimizer("<operators>", self._operators, self.trials, weight_decay=0.0),
        ]

    def logits(self, images: Tensor) -> Tensor:
        # A short last batch is not worth a compilation, and nor is evaluation.
        is_usual = self._module.training and len(images) == self.training.batch_size
        logits: Tensor = (self._compiled if is_usual else self._module)(images)
        return logits

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        if self._captured and len(images) == self.training.batch_size:
            return self._captured(images, targets)
        return self.uncaptured_step(images, targets)

    def uncaptured_step(self, images: Tensor, targets: Tensor) -> Tensor:
        scores = self.backward(images, targets)
        for optimizer in self._optimizers:
            optimizer.step()
        return scores

    def backward(self, images: Tensor, targets: Tensor) -> Tensor:
        scores = self.scores(images)
        gradients = torch.autograd.grad(cross_entropy(scores, targets), self._leaves, allow_unused=True)
        if any(gradient is None for gradient in gradients):  # torch's optimisers skip such a weight, and ours cannot
            reason = "in some steps a weight gets no gradient"
            raise PathFailure([trial.key for trial in self.trials], BUFFERED_PATHS, reason)
        pairs = zip(self._leaf_gradients, gradients, strict=True)  # our own layers write some in place
        if elsewhere := [(place, found) for place, found in pairs if place.data_ptr() != found.data_ptr()]:
            torch._foreach_copy_([place for place, _ in elsewhere], [found for _, found in elsewhere])
        if self.training.l2 and self._penalised is not None and self._penalised.requires_grad:
            buffer = self._layers if id(self._penalised) in self._layers.gradient_places else self._backbone
            factor = 2 * self.training.l2.weight
            buffer.column(buffer.gradients, self._penalised).add_(
                buffer.column(buffer.values, self._penalised), alpha=factor
            )
        return scores.detach()

    def capture(self, batch: tuple[Tensor, Tensor]) -> None:
        """Make `step` replay a graph. This moves the random streams, and nothing else."""
        self.start_epoch(0)
        with undone(self.trials) as undo:

            def restart() -> None:
                undo()
                self.start_epoch(0)
                self.reseed("capture")

            restart()
            self.uncaptured_step(*batch)
            if reason := obstacle(partial(self.uncaptured_step, *batch), self.device):
                raise PathFailure([trial.key for trial in self.trials], [GRAPH], reason)
            sources = [stream.source(self.device) for trial in self.trials for stream in trial.network.own_streams()]
            self._captured = CapturedStep(self.uncaptured_step, batch, sources, restart)

    def start_epoch(self, steps_taken: int) -> None:
        super().start_epoch(steps_taken)
        for optimizer in self._optimizers:
            optimizer.set_steps(steps_taken)

    def set_rates(self, share: float) -> None:
        rates = [trial.learning_rate(share) for trial in self.trials]
        backbone, *others = self._optimizers
        backbone.set_rates([rate * trial.backbone_share for rate, trial in zip(rates, self.trials, strict=True)])
        for optimizer in others:
            optimizer.set_rates(rates)

    def set_training(self, training: bool) -> None:
        self._module.training = training  # the layers follow their own networks, which may keep some in evaluation
        super().set_training(training)

    def gradients(self, number: int) -> dict[str, Tensor | None]:
        places = self._backbone.gradient_places | self._layers.gradient_places | self._operators.gradient_places
        weights = self.trials[number].network.model.named_parameters()
        return {name: places.get(id(weight)) for name, weight in weights if weight.requires_grad}

    def paths(self, number: int) -> dict[str, str | None]:
        tried: dict[str, str | None] = {path: None for path in (STACKING, COMPILE) if path in self._paths}
        if GRAPH in self._paths:
            tried[GRAPH] = None if self._captured else "the training set holds no full batch"
        if KERNELS in self._paths:
            stack = self._module if isinstance(self._module, Stack) else None
            tried[KERNELS] = stack.kernel_use(number) if stack else kernel_use(self.trials[0].network)
        if CONVOLUTIONS in self._paths and isinstance(self._module, Stack):
            tried[CONVOLUTIONS] = None if self._module.has_used_own_layers() else "torch's are as fast at these sizes"
        return tried

    def close(self) -> None:
        if self._captured:
            self._captured.close()
            self._captured = None


class _AsWritten(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images.clone(memory_format=torch.contiguous_format))
        return logits[None]
