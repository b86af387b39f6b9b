"""Tests trained members. This is the only place where the test set is read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from poolbench.datasets.splits import Indices
from poolbench.fast.buffered_model import Team
from poolbench.plugin import Operator
from poolbench.results.outcome import Outcome
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.training.metrics import Measured, measure
from poolbench.training.preview import preview


def score(
    team: Team, operators: Sequence[Operator], feed: Batches, cohort: Cohort, context: WorkerContext
) -> Iterator[Outcome]:
    tests = _measure(team, feed, feed.parts.test, cohort, context)
    validations = _measure(team, feed, feed.parts.validation, cohort, context) if len(feed.parts.validation) else None
    for number, (member, operator, test) in enumerate(zip(team.members, operators, tests, strict=True)):
        network, validation = member.network, validations[number] if validations else None
        learned = {
            f"{swap.site}.{name}": values.detach().flatten().tolist()
            for swap in network.swaps
            for name, values in operator.learned(network.operator_at(swap.site)).items()
        }
        if test is None or not all(np.isfinite(values).all() for values in learned.values()):
            yield Outcome(status="diverged", error="the trained network gives NaN or infinite values")
            continue
        size = sum(weight.numel() for weights in network.parameters() for weight in weights)
        common = {"parameters": size, "seconds": member.course.seconds}
        yield Outcome(
            status="ok",
            metrics=test.metrics | common,
            validation=validation.metrics | common if validation else {},
            classes=test.classes,
            confusion=test.confusion,
            learned=learned,
            preview=preview(network, operator, feed, cohort.setting.dataset.public),
        )


def _measure(team: Team, feed: Batches, part: Indices, cohort: Cohort, context: WorkerContext) -> list[Measured | None]:
    """Each member's metrics on a part of the data; None where its output is not finite."""

    def predict(batches: Iterator[Tensor]) -> NDArray[Any]:
        return team.predict(batches, lambda: context.tick(1)).cpu().numpy()

    wanted, labels = cohort.setting.evaluation, feed.labels[part].cpu().numpy()
    positive = None if wanted.positive_class is None else cohort.data.classes.index(wanted.positive_class)
    scores, agreements = predict(feed.evaluation(part)), {}
    if wanted.noise:
        agreements["noisy_accuracy"] = predict(feed.noisy(part, wanted.noise)).argmax(2) == labels
    if wanted.shift:
        agreements["shift_consistency"] = predict(feed.shifted(part, wanted.shift)).argmax(2) == scores.argmax(2)
    results = [measure(own, labels, positive) if np.isfinite(own).all() else None for own in scores]
    for number, result in enumerate(results):
        if result:
            result.metrics.update({name: float(agrees[number].mean()) for name, agrees in agreements.items()})
    return results
