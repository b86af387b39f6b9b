"""The time of using a report's model and of showing it in a notebook, for a small study and one of 10,000 trials.

The large report repeats the small one's trials, with their weights and predictions, over 100 settings and 20 seeds.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit

from PIL import Image
from scale import RECIPE, enlarge, seconds
from tabulate import tabulate

import poolbench
from poolbench.analysis.leaderboard import analyse
from poolbench.recipe.document import read
from poolbench.recipe.plan import checked_plan

IMAGES = 1000


def large_report(small: poolbench.Report) -> poolbench.Report:
    plan = checked_plan(read(RECIPE, {"training.learning_rate": [(number + 1) / 1e4 for number in range(100)]}))
    large = enlarge(small, len(plan.settings))
    names = {}
    for record, (name, setting) in zip(large.settings, plan.settings.items(), strict=True):
        names[record.name], record.name, record.config = name, name, plan.written(setting)
    for trial in large.trials:
        trial.setting = names[trial.setting]
    large.recipe = plan.resolved()
    by_weights = {small.trials[place].weights: each for place, each in small.predictions().items()}
    predictions = {place: by_weights[trial.weights] for place, trial in enumerate(large.trials)}
    return analyse(large).attach_predictions(lambda: predictions)


def times(report: poolbench.Report) -> dict[str, float]:
    Path("report.json").write_text(report.model_dump_json(), encoding="utf-8")
    which = "report.json", "--operator", "alpha", "--setting", report.settings[0].name
    return {
        f"predict, {IMAGES:,} files": seconds("predict", *which, "images"),
        "export to .pt2": seconds("export", *which, "--output", "model.pt2"),
        "export to .onnx": seconds("export", *which, "--output", "model.onnx"),
        "inline display": timeit(report._repr_html_, number=1),
        "to_frame('predictions')": timeit(partial(report.to_frame, "predictions"), number=1),
    }


def main() -> None:
    Path("images").mkdir()
    for number in range(IMAGES):
        Image.new("L", (32, 32), number % 256).save(f"images/{number}.png")
    small = poolbench.run(RECIPE, overrides={"execution.keep_weights": True}, quiet=True)
    small.to_frame(), small._repr_html_()  # the first calls import pandas and matplotlib
    few, many = times(small), times(large_report(small))
    rows = [[name, few[name], many[name]] for name in few]
    print(tabulate(rows, ["seconds", "15 trials", "10,000 trials"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
