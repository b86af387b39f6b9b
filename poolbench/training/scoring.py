"""Tests trained networks. This is the only place where the test set is read."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from poolbench.datasets.splits import Indices
from poolbench.results.outcome import Outcome, Sampling
from poolbench.results.predictions import Predictions
from poolbench.training import influence
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.training.cohort_model import CohortModel
from poolbench.training.metrics import Measured, measure
from poolbench.training.preview import preview


def score(model: CohortModel, batches: Batches, cohort: Cohort, context: WorkerContext) -> Iterator[Outcome]:
    parts = batches.parts
    tests = _measure(model, batches, parts.test, cohort, context)
    validations = _measure(model, batches, parts.validation, cohort, context) if len(parts.validation) else None
    for number, (trial, test) in enumerate(zip(model.trials, tests, strict=True)):
        network, validation = trial.network, validations[number] if validations else None
        learned = {
            f"{swap.site}.{name}": values.detach().flatten().tolist()
            for swap in network.swaps
            for name, values in network.operators[swap.site].learned(network.module_at(swap.site)).items()
        }
        if test is None or not all(np.isfinite(values).all() for values in learned.values()):
            yield Outcome(status="diverged", error="the trained network gives NaN or infinite values")
            continue
        size = sum(weight.numel() for weight in network.model.parameters() if weight.requires_grad)
        common = {"parameters": size, "seconds": trial.progress.seconds}
        yield Outcome(
            status="ok",
            metrics=test.metrics | common,
            validation=validation.metrics | common if validation else {},
            validation_rates=_class_rates(validation) if validation else {},
            classes=test.classes,
            confusion=test.confusion,
            learned=learned,
            sampling=_sampling(test, parts.test, cohort),
            predictions=_predictions(test, parts.test, batches).packed(),
            preview=preview(network, batches, cohort.setting.dataset.public),
        )


def _class_rates(measured: Measured) -> dict[str, list[float]]:
    return {name: [getattr(each, name) for each in measured.classes] for name in ("precision", "recall", "f1")}


def _sampling(test: Measured, images: Indices, cohort: Cohort) -> Sampling:
    """With k folds, the spread between folds shows what the blocks would, so none are kept."""
    split = cohort.setting.split
    groups = cohort.data.groups(split.group)
    influences = {} if split.method == "k-fold" else test.influences
    return influence.summarise(influences, images if groups is None else groups[images])


def _predictions(test: Measured, images: Indices, batches: Batches) -> Predictions:
    labels, smallest = batches.labels[images].cpu().numpy(), np.min_scalar_type(len(test.classes))
    return Predictions(
        images, labels.astype(smallest), test.predicted.astype(smallest), test.confidence.astype(np.float16)
    )


def _measure(
    model: CohortModel, batches: Batches, part: Indices, cohort: Cohort, context: WorkerContext
) -> list[Measured | None]:
    """Each trial's metrics on a part of the data; None where its output is not finite."""

    def predict(images: Iterator[Tensor]) -> NDArray[Any]:
        return model.predict(images, lambda: context.tick(1)).cpu().numpy()

    wanted, labels = cohort.setting.evaluation, batches.labels[part].cpu().numpy()
    scores, agreements = predict(batches.evaluation(part)), {}
    if wanted.noise:
        agreements["noisy_accuracy"] = predict(batches.noisy(part, wanted.noise)).argmax(2) == labels
    if wanted.shift:
        agreements["shift_consistency"] = predict(batches.shifted(part, wanted.shift)).argmax(2) == scores.argmax(2)
    results = [measure(own, labels) if np.isfinite(own).all() else None for own in scores]
    for number, result in enumerate(results):
        if result:
            result.metrics.update({name: float(agrees[number].mean()) for name, agrees in agreements.items()})
            result.influences.update({name: influence.of_mean(agrees[number]) for name, agrees in agreements.items()})
    return results
