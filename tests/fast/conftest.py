import pytest


@pytest.fixture
def small_study(stripes):
    """In float64, where rounding stays far below any real difference. Its last batch is a short one."""
    return {
        "dataset": stripes(train=60, test=12),
        "operators": ["t-max-avg", {"name": "alpha", "learnable": True}],
        "baselines": [],
        "seeds": 1,
        "training": {"epochs": 3, "precision": "float64", "learning_rate": 0.01, "optimizer": "sgd"},
    }


@pytest.fixture
def same_as_plain(run):
    """Runs a recipe by default and with `plain`, requires the same numbers, and returns the default run's report."""

    def figures(report):
        assert report.ok, [trial.error for trial in report.trials]
        found = []
        for trial in report.trials:
            found += [trial.metrics["loss"], *(epoch.train_loss for epoch in trial.history)]
            found += [value for values in trial.learned.values() for value in values]
        return found

    def same_as_plain(recipe, tolerance=1e-9):
        report = run(recipe)
        assert figures(report) == pytest.approx(figures(run(recipe, plain=True)), rel=tolerance, abs=tolerance)
        return report

    return same_as_plain
