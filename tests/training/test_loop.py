import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn import metrics

from poolbench.architectures.lenet import LeNet5
from poolbench.fast.stacking.optimizers import BufferOptimizer
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.network.random_streams import CPU
from poolbench.operators.standard import Max
from poolbench.recipe.sections import Pool, Training
from poolbench.training.metrics import measure
from poolbench.training.trial_state import TrialState


@pytest.mark.parametrize("classes", [2, 7])
def test_metrics_are_scikit_learns(classes):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, 300)
    scores = log_softmax(random.normal(size=(300, classes)) + np.eye(classes)[labels], axis=1)
    guesses, odds, found = scores.argmax(1), np.exp(scores), measure(scores, labels)
    macro, each = (metrics.precision_recall_fscore_support(labels, guesses, average=kind) for kind in ("macro", None))
    assert found.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, guesses),
            "top5": metrics.top_k_accuracy_score(labels, odds, k=5) if classes > 5 else 1,
            "loss": metrics.log_loss(labels, odds),
            "auc": metrics.roc_auc_score(labels, odds if classes > 2 else odds[:, 1], multi_class="ovr"),
            **dict(zip(["precision", "recall", "f1"], macro, strict=False)),
        }
    )
    np.testing.assert_allclose([[c.precision, c.recall, c.f1, c.support] for c in found.classes], np.transpose(each))
    assert found.confusion == metrics.confusion_matrix(labels, guesses).tolist()
    assert np.mean(found.classes[1].roc) == pytest.approx(found.classes[1].auc, abs=0.015)


def test_a_roc_curve_with_ties_is_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 200)
    scores = log_softmax(random.integers(0, 3, (200, 2)) + np.eye(2)[labels], axis=1).round(6)
    odds, found = scores[:, 1] - scores[:, 0], measure(scores, labels).classes[1]
    false, true, _ = metrics.roc_curve(labels, odds)
    assert found.auc == pytest.approx(metrics.auc(false, true))
    assert found.roc == pytest.approx(np.interp(np.linspace(0, 1, len(found.roc)), false, true), abs=1e-4)


def course(losses, **training):
    trial = TrialState(
        NetworkSpec(LeNet5(), Pool(), Max(), (1, 32, 32), 2), Training(monitor="loss", **training), 0, CPU
    )
    for loss in losses:
        if trial.is_running:
            trial.end_epoch({"train_loss": 1, "train_accuracy": 1, "validation_loss": loss, "validation_accuracy": 1})
    return trial.progress


def test_schedules_are_torchs():
    losses = [5, 4, 4, 4, 4, 3, 3, 3, 3, 3]
    for schedule in ("cosine", "plateau"):
        optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.001), []
        schedulers = torch.optim.lr_scheduler
        scheduler = (
            schedulers.CosineAnnealingLR(optimizer, 10)
            if schedule == "cosine"
            else schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        )
        for loss in losses:
            expected.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step(*[loss] * (schedule == "plateau"))
        assert [epoch.learning_rate for epoch in course(losses, schedule=schedule).history] == pytest.approx(expected)


def test_early_stopping_waits_for_its_patience():
    stopped = course([3, 2, 2.5, 1, 1.5, 1.5, 0.5], early_stopping=2)
    assert (len(stopped.history), stopped.best_epoch) == (6, 4)


def test_the_best_epochs_weights_are_tested_and_kept(run, recipe):
    training = {"epochs": 6, "learning_rate": 0.03, "monitor": "loss"}
    report = run(
        recipe | {"training": training, "operators": ["max"], "baselines": [], "execution": {"keep_weights": True}}
    )
    assert any(trial.tested_epoch < 6 for trial in report.trials)
    data = np.load(recipe["dataset"]["path"])
    for trial in report.trials:
        assert trial.validation["loss"] == pytest.approx(
            min(epoch.validation_loss for epoch in trial.history), rel=1e-4
        )
        model = assemble(NetworkSpec(LeNet5(), Pool(), Max(), (1, 32, 32), 3), 9).model
        model.load_state_dict(
            {name: torch.tensor(value) for name, value in np.load(f".poolbench/{trial.weights}").items()}
        )
        loss = torch.nn.functional.cross_entropy(
            model(torch.tensor(data["x_test"])[:, None] / 255), torch.tensor(data["y_test"])
        )
        assert trial.metrics["loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_noise_and_shifts_hurt_in_proportion(run, recipe):
    recipe |= {"seeds": 1, "baselines": [], "training": {"epochs": 8}, "normalize": "channel"}
    slight, severe = run(recipe | {"evaluation": [{"noise": 0.001, "shift": 1}, {"noise": 50, "shift": 16}]}).trials
    assert slight.metrics["noisy_accuracy"] == slight.metrics["accuracy"] > 0.9
    assert slight.metrics["shift_consistency"] > 0.9
    assert max(severe.metrics["noisy_accuracy"], severe.metrics["shift_consistency"]) < 0.7


def test_learned_alphas_are_reported(run, recipe):
    (trial,) = run(
        recipe | {"operators": [{"name": "alpha", "learnable": True, "per": "channel"}], "baselines": [], "seeds": 1}
    ).trials
    assert {name: len(values) for name, values in trial.learned.items()} == {"pool1.alpha": 6, "pool2.alpha": 16}
    assert all(0 < abs(value - 0.5) < 0.1 for value in trial.learned["pool1.alpha"])


def test_lenet_learns_real_mnist(run, recipe, real_data):
    split = {"subset": 6000, "test_subset": 1000}
    report = run(recipe | {"dataset": "mnist", "split": split, "seeds": 1, "training": {"epochs": 2, "batch_size": 32}})
    assert min(each.mean for each in report.leaderboard) > 0.88


def test_one_cycle_changes_the_rate_at_every_step(run, recipe, monkeypatch):
    rates, step = [], BufferOptimizer.step

    def noting(optimizer):
        rates.extend(rows.rate.item() for rows in optimizer._runs.values())
        step(optimizer)

    monkeypatch.setattr(BufferOptimizer, "step", noting)
    training = {"epochs": 2, "batch_size": 9, "schedule": "one-cycle", "learning_rate": 0.01}
    run(recipe | {"seeds": 1, "validation": 0, "training": training})
    assert rates[-20:] == pytest.approx(np.interp(np.arange(20) + 0.5, [0, 4, 20], [0, 0.01, 0]))
