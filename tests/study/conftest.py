import zlib

import numpy as np
import pytest

from poolbench.results.outcome import Outcome
from poolbench.study.runner import TrialRunner
from poolbench.training.loop import TrialResult


@pytest.fixture
def scripted(monkeypatch, trained):
    """Puts a function in the place of training, and returns the list of the trials that it is asked for.

    The function gives a trial's accuracy, to which a little noise is added, or else its whole outcome.
    """
    asked = []

    def outcome(trial, result, noise):
        if isinstance(result, Outcome):
            return result
        name = f"{trial.variant.operator.entry()} {trial.learning_rate} {trial.seed} {trial.fold}"
        test, validation = np.random.default_rng(zlib.crc32(name.encode())).normal(result, noise, 2)
        return Outcome(
            status="ok",
            metrics={"accuracy": test, "loss": 1 - test},
            validation={"accuracy": validation, "loss": 1 - validation},
        )

    def scripted(result_of, noise=0.001):
        def train(runner, cohorts, may_diverge):
            for cohort in cohorts:
                results = {key: outcome(trial, result_of(trial), noise) for key, trial in cohort.trials.items()}
                asked.extend(cohort.trials.values())
                runner._keep(cohort, {key: TrialResult(each) for key, each in results.items()})

        monkeypatch.setattr(TrialRunner, "_train", train)
        return asked

    return scripted
