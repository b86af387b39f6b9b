"""Adds the positive class's metrics to a stored outcome, so that choosing another class trains nothing again."""

from poolbench.datasets.cache import Decoded
from poolbench.recipe.sections import Setting
from poolbench.results.outcome import Outcome
from poolbench.results.predictions import Predictions
from poolbench.training import influence


def with_positive_class(outcome: Outcome, setting: Setting, data: Decoded) -> Outcome:
    if setting.evaluation.positive_class is None or not (outcome.predictions and outcome.sampling):
        return outcome
    positive, sampling = data.classes.index(setting.evaluation.positive_class), outcome.sampling
    test = {f"positive_{name}": getattr(outcome.classes[positive], name) for name in ("precision", "recall", "f1")}
    validation = {f"positive_{name}": rates[positive] for name, rates in outcome.validation_rates.items()}
    if sampling.blocks:  # k folds keep none
        own, groups = Predictions.unpack(outcome.predictions), data.groups(setting.split.group)
        influences = influence.of_class_rates(own.label, own.predicted, len(data.classes), positive)
        units = own.image if groups is None else groups[own.image]
        added = influence.summarise({name: influences[name] for name in test}, units)
        sampling = sampling.model_copy(update={"blocks": sampling.blocks | added.blocks})
    return outcome.model_copy(
        update={"metrics": outcome.metrics | test, "validation": outcome.validation | validation, "sampling": sampling}
    )
