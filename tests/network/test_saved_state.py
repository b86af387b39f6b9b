"""Wherever a layer keeps its state, the best epoch's state is tested, and a loaded model has it or is refused."""

import numpy as np
import pytest
import torch

from poolbench import InputError, load_model
from poolbench.training.trial_state import TrialState

LAYERS = """
import random
from torch import nn

class InAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def steps(self):
        self.count += self.training
        return self.count

    def forward(self, x):
        return nn.functional.max_pool2d(x, 2) * (1 + self.steps() / 4)

class BesideGenerator(InAttribute):
    def __init__(self):
        super().__init__()
        self.source = random.Random(0)

    def steps(self):
        self.source.random()
        return super().steps()

class InClosure(InAttribute):
    def __init__(self):
        super().__init__()
        count = 0

        def steps():
            nonlocal count
            count += self.training
            return count

        self.steps = steps

class InSlots(InAttribute):
    class Counter:
        __slots__ = ("count",)

    def __init__(self):
        super().__init__()
        self.counter = self.alias = self.Counter()
        self.counter.count = 0

    def steps(self):
        self.counter.count += self.training
        return self.alias.count
"""


@pytest.fixture
def study(recipe, write):
    write("layers.py", LAYERS)
    return lambda layer, **training: (
        recipe
        | {
            "operators": [{"name": "module", "source": f"layers.py:{layer}"}],
            "baselines": [],
            "seeds": 1,
            "training": training,
            "execution": {"keep_weights": True},
        }
    )


@pytest.mark.parametrize("layer", ["InAttribute", "BesideGenerator", "InClosure", "InSlots"])
def test_the_best_epoch_is_tested_as_if_training_had_ended_there(layer, study, run, monkeypatch):
    monkeypatch.setattr(TrialState, "_score", lambda self, epoch: (-epoch.epoch, 0))
    (short,), (long,) = (run(study(layer, epochs=epochs)).trials for epochs in (1, 3))
    assert (long.tested_epoch, len(long.history)) == (1, 3)
    assert long.metrics["loss"] == short.metrics["loss"]


@pytest.mark.parametrize("layer", ["BesideGenerator", "InClosure"])
def test_a_loaded_model_has_the_state_that_was_tested(layer, study, run, recipe):
    report = run(study(layer, epochs=1))
    with np.load(recipe["dataset"]["path"]) as arrays:
        shares = load_model(report)(torch.from_numpy(arrays["x_test"])[:, None] / 255).softmax(1)
    np.testing.assert_allclose(shares.amax(1).detach(), report.predictions()[0].confidence, atol=1e-3)


def test_a_model_whose_state_no_file_can_hold_is_refused(study, run, trained):
    report = run(study("InSlots", epochs=1))
    trained.clear()
    with pytest.raises(InputError, match="a file of weights cannot hold"):
        load_model(report)
    assert trained == []
