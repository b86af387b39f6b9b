from pathlib import Path

import poolbench
from poolbench.conformance import assert_conforms


def test_the_package_conforms():
    assert_conforms("poolbench-example")


def test_max_pooling_finds_the_specks_that_averaging_loses(tmp_path):
    report = poolbench.run(Path(__file__).parents[1] / "recipe.yaml", store=tmp_path, quiet=True)
    means = {standing.label: standing.mean for standing in report.leaderboard}
    assert means["max"] > means["avg"]
    assert report.environment.plugins == {"poolbench-example": "0.1.0"}
    assert len(next(t for t in report.trials if t.label == "mean-spread").learned["pool.share"]) == 8
