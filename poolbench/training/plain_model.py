"""One trial's own module, trained by ordinary PyTorch. This defines every result."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, optim

from poolbench.training.cohort_model import CohortModel, cross_entropy
from poolbench.training.trial_state import TrialState


class PlainModel(CohortModel):
    def __init__(self, trial: TrialState) -> None:
        super().__init__([trial])
        self.module = trial.network.model

    def logits(self, images: Tensor) -> Tensor:
        # The module gets a copy in torch's usual layout, which it may view or change in place.
        logits: Tensor = self.module(images.clone(memory_format=torch.contiguous_format))
        return logits[None]

    def backward(self, images: Tensor, targets: Tensor) -> Tensor:
        """Leave the loss's gradient in the weights' `grad`, and return the 1×N×K log-probabilities."""
        self.module.zero_grad()
        scores = self.scores(images)
        loss = cross_entropy(scores, targets)
        if l2 := self.training.l2:
            loss = loss + l2.weight * self.trials[0].network.layers.get_parameter(f"{l2.layer}.weight").square().sum()
        loss.backward()
        return scores.detach()

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        scores = self.backward(images, targets)
        self._optimizer.step()
        return scores

    def set_rates(self, share: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self.trials[0].learning_rate(share) * group["share"]

    def gradients(self, number: int) -> dict[str, Tensor | None]:
        weights = self.trials[number].network.model.named_parameters()
        return {name: weight.grad for name, weight in weights if weight.requires_grad}

    @cached_property
    def _optimizer(self) -> optim.Optimizer:
        """Made on first use, since torch then imports its compiler, and testing needs no optimiser."""
        trial, training = self.trials[0], self.training
        layers, operators = trial.network.parameters()
        backbone, frozen, decay = trial.network.backbone(), trial.network.frozen(), training.weight_decay
        rest = [weight for weight in layers if weight not in backbone and weight not in frozen]
        groups: list[dict[str, Any]] = [
            {
                "params": [each for each in layers if each in backbone],
                "weight_decay": decay,
                "share": trial.backbone_share,
            },
            {"params": rest, "weight_decay": decay, "share": 1},
            {"params": operators, "weight_decay": 0.0, "share": 1},
        ]
        groups = [group for group in groups if group["params"]]
        optimizer: optim.Optimizer
        if training.optimizer == "sgd":  # its foreach form would change the gradients in place
            nesterov = training.nesterov and training.momentum > 0
            optimizer = optim.SGD(groups, momentum=training.momentum, nesterov=nesterov, foreach=False)
        elif training.optimizer == "rmsprop":
            optimizer = optim.RMSprop(groups)
        else:
            optimizer = optim.Adam(groups, decoupled_weight_decay=training.optimizer == "adamw", fused=True)
        for name, weight in trial.network.model.named_parameters():
            optimizer.state[weight] = trial.optimizer_state[name]
        return optimizer
