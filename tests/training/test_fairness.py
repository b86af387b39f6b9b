"""The rules of a fair comparison, in order."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from poolbench import InputError
from poolbench.architectures.blocks import SkinCnn
from poolbench.datasets.cache import prepare
from poolbench.fast.buffered_model import BufferedModel
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.operators.attention import Lip
from poolbench.operators.identity import Identity
from poolbench.operators.standard import Max
from poolbench.recipe.document import read
from poolbench.recipe.plan import Trial, draft_plan
from poolbench.recipe.sections import Pool
from poolbench.training.batches import Batches
from poolbench.training.trial_state import TrialState

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

CPU = torch.device("cpu")
MIXED = ["max", "avg", "t-max-avg", "avg-topk", {"name": "alpha", "learnable": True}, "gated"]

NOISY_TWIN = """
    import torch
    from poolbench.plugin import WindowOperator, hookimpl

    class Quiet(WindowOperator):
        name = "quiet"
        def reduce(self, window):
            return window.mean(-1)

    class Noisy(Quiet):
        name = "noisy"
        def weights(self, channels):
            return {"idle": torch.randn(channels, 1, 1)}
        def reduce(self, window, idle):
            return window.mean(-1) + 0 * idle * torch.rand(())

    @hookimpl
    def poolbench_operators():
        return [Quiet, Noisy]
"""


def trials_of(recipe, rates=None):
    plan = draft_plan(read(recipe))
    plan.document.problems.stop_if_any()
    (setting,) = plan.settings.values()
    data = prepare(setting.dataset, "source")
    rates = rates or [0.01] * len(plan.variants)
    variants = [replace(variant, learning_rate=rate) for variant, rate in zip(plan.variants, rates, strict=True)]
    trials = [TrialState.start("", Trial("", setting, variant, 0, None), data, CPU) for variant in variants]
    return trials, Batches(setting, data, 0, None, CPU)


def test_one_seed_starts_shared_layers_alike_whatever_the_operator():
    def weights(operator, seed=0):
        return assemble(NetworkSpec(SkinCnn(), Pool(sites="head"), operator, (3, 16, 16), 2), seed).model.state_dict()

    plain = weights(Max())
    for other in (weights(Lip()), weights(Identity())):
        same = [name for name in plain if other[name].shape == plain[name].shape and not name.startswith("dense1")]
        assert "output.weight" in same
        assert all(torch.equal(plain[name], other[name]) for name in same)
    assert not torch.equal(plain["output.weight"], weights(Max(), seed=1)["output.weight"])


def test_a_random_learnable_operator_shifts_no_weights_batches_augmentation_or_dropout(run, recipe, write):
    recipe |= {"plugins": [write("twin.py", NOISY_TWIN)], "operators": ["noisy"], "baselines": ["quiet"], "seeds": 1}
    recipe |= {"architecture": {"name": "lenet5", "dropout": 0.3}, "augment": {"flip": True, "crop": 2, "rotate": 10}}
    noisy, quiet = run(recipe | {"execution": {"cohort_size": 1}}).trials
    for ours, theirs in zip(noisy.history, quiet.history, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), rel=1e-6)


def test_the_test_set_decides_nothing(run, recipe, stripes):
    recipe |= {"operators": [{"name": "alpha", "alpha": [0.2, 0.8]}], "training": {"epochs": 5, "early_stopping": 1}}
    reports = [run(recipe | {"dataset": stripes(f"{seed}.npz", test_seed=seed)}) for seed in (1, 2)]
    courses = [[(trial.history, trial.tested_epoch) for trial in report.trials] for report in reports]
    entries = [{each.label for each in report.leaderboard if each.entry} for report in reports]
    assert (courses[0], entries[0]) == (courses[1], entries[1])
    assert reports[0].trials[0].metrics["loss"] != reports[1].trials[0].metrics["loss"]


@pytest.mark.parametrize(
    ("architecture", "training", "optimizer"),
    [
        ("lenet5", {"weight_decay": 0.1}, torch.optim.Adam),
        ("lenet5", {"optimizer": "adamw", "weight_decay": 0.1}, torch.optim.AdamW),
        ("lenet5", {"optimizer": "rmsprop", "class_weights": {"1": 3}}, torch.optim.RMSprop),
        ("lenet5", {"optimizer": "sgd", "nesterov": True, "label_smoothing": 0.2}, torch.optim.SGD),
        (
            {"name": "skin-cnn", "dropout": 0, "input_size": 8},
            {"optimizer": "sgd", "l2": {"layer": "dense1"}},
            torch.optim.SGD,
        ),
    ],
)
def test_a_trial_follows_plain_pytorch_training_it_alone(recipe, stripes, architecture, training, optimizer):
    recipe |= {
        "dataset": stripes(train=70, classes=2),
        "architecture": architecture,
        "operators": MIXED,
        "baselines": [],
    }
    trials, data_batches = trials_of(
        recipe | {"training": {"precision": "float64", **training}}, [0.001, 0.001, 0.002, 0.0005, 0.001, 0.001]
    )
    references = [TrialState(each.spec, each.training, 0, CPU).network for each in trials]
    batches = list(data_batches.training(0))
    stack = BufferedModel(trials, ["stacking", "kernels", "convolutions"])
    stack.start_epoch(0)
    for batch in batches:
        stack.step(*batch)

    for trial, network in zip(trials, references, strict=True):
        model, (layers, own) = network.model.train(), network.parameters()
        groups = [
            {"params": layers, "weight_decay": training.get("weight_decay", 0)},
            {"params": own, "weight_decay": 0},
        ]
        options = {"momentum": 0.9, "nesterov": "nesterov" in training} if optimizer is torch.optim.SGD else {}
        plain = optimizer(groups, lr=trial.learning_rate(), **options)
        for images, targets in batches:
            logits, labels = model(images), targets.argmax(1)
            if logits.shape[1] == 1:
                loss = (
                    F.binary_cross_entropy_with_logits(logits[:, 0], labels.double())
                    + 0.01 * model.dense1.weight.square().sum()
                )
            else:
                weights = torch.tensor([1.0, 3 if "class_weights" in training else 1]).double()
                smoothing = training.get("label_smoothing", 0.0)
                loss = F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=smoothing).mean()
            plain.zero_grad()
            loss.backward()
            plain.step()
        expected = model.state_dict()
        torch.testing.assert_close(trial.network.model.state_dict(), expected, rtol=0, atol=1e-9)


def test_trials_stop_and_slow_down_by_themselves_as_they_would_alone(run, recipe, trained):
    training = {
        "epochs": 7,
        "learning_rate": [1e-300, 0.01],
        "early_stopping": 2,
        "precision": "float64",
        "monitor": "loss",
    }
    recipe |= {"training": training | {"schedule": "plateau", "plateau_patience": 1}, "seeds": 1, "baselines": ["max"]}
    recipe |= {
        "operators": ["stochastic"],
        "architecture": {"name": "lenet5", "dropout": 0.2},
        "augment": {"shift": 0.5},
    }
    together = run(recipe)
    assert [len(cohort.trials) for cohort in trained] == [4]
    alone = run(recipe | {"execution": {"cohort_size": 1}}, store="other")
    assert len({len(trial.history) for trial in together.trials}) > 1
    for a, b in zip(together.trials, alone.trials, strict=True):
        assert ([e.learning_rate for e in a.history], a.tested_epoch) == (
            [e.learning_rate for e in b.history],
            b.tested_epoch,
        )
        assert a.metrics["loss"] == pytest.approx(b.metrics["loss"], abs=1e-9)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("architecture", ["lenet5", {"name": "skin-cnn", "input_size": 8}])
def test_a_trial_that_goes_nan_harms_no_other(recipe, precision, architecture):
    def states(poisoned):
        trials, data_batches = trials_of(recipe | {"architecture": architecture, "training": {"precision": precision}})
        stack = BufferedModel(trials, ["stacking", "kernels", "convolutions"])
        if poisoned:
            next(trials[1].network.model.parameters()).data.fill_(math.nan)
        stack.start_epoch(0)
        torch.manual_seed(0)
        for batch in list(data_batches.training(0))[:2]:
            stack.step(*batch)
        return [trial.network.tensors() for trial in trials]

    clean, poisoned = states(False), states(True)
    assert poisoned[1]["output.weight"].isnan().all()
    torch.testing.assert_close(poisoned[::2], clean[::2], rtol=0, atol=0)


def test_the_same_recipe_gives_the_same_numbers_in_any_order(run, recipe, numbers):
    recipe |= {
        "operators": ["stochastic", "alpha"],
        "augment": {"shift": 0.1},
        "evaluation": {"noise": 0.1, "shift": 2},
    }
    reordered = recipe | {"operators": ["alpha", "stochastic"], "seeds": [1, 0]}
    assert numbers(run(recipe)) == numbers(run(reordered, store="other"))


def test_diverged_trials_are_shown_and_counted(run, recipe):
    training = {"epochs": 2, "optimizer": "sgd", "learning_rate": [0.01, 1e30]}
    report = run(recipe | {"architecture": "simple-cnn", "training": training, "baselines": ["max"]})
    assert [trial.status for trial in report.trials] == ["ok"] * 4 + ["diverged"] * 4
    assert [(each.n, each.failed) for each in report.leaderboard] == [(2, 0)] * 2 + [(0, 2)] * 2
    assert not report.ok


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"architecture": "deep-cnn", "pool": {"output_size": 4}},
            "output_size: 4 on the 4×4 map at head makes every window one value",
        ),
        (
            {"operators": [{"name": "avg-topk", "k": 4}], "baselines": ["avg"]},
            r"avg-topk\(k=4\) is the same function as avg",
        ),
    ],
)
def test_a_comparison_that_cannot_differ_is_refused_before_training(run, recipe, trained, changes, reason):
    with pytest.raises(InputError, match=reason):
        run(recipe | changes)
    assert trained == []


@pytest.mark.usefixtures("with_costs")
def test_cost_is_timed_alone_and_so_is_training_when_it_is_the_metric(run, recipe, trained):
    report = run(recipe | {"metric": "seconds"})
    assert {len(cohort.trials) for cohort in trained} == {1}
    assert all(each.cost > 0 for each in report.leaderboard)
    assert np.all(np.diff([each.mean for each in report.leaderboard]) >= 0)
