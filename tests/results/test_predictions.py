import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from poolbench import InputError, load_report


def test_every_trials_predictions_lie_beside_the_report_which_is_judged_without_them(run, recipe, cli):
    report = run(recipe | {"split": {"folds": 2}, "baselines": ["max"]}, out="out")
    with np.load(recipe["dataset"]["path"]) as data:
        labels = np.concatenate([data["y_train"], data["y_test"]])
    for found in (report.predictions(), load_report("out").predictions()):
        assert sorted(found) == list(range(8))
        for place, own in found.items():
            assert confusion_matrix(labels[own.image], own.predicted).tolist() == report.trials[place].confusion
            assert (own.label == labels[own.image]).all()
            assert own.confidence.min() > 0.33

    run(recipe, out="other")
    shutil.copy("other/predictions.npz", "out")
    with pytest.raises(InputError, match="belongs to another report"):
        load_report("out").predictions()
    Path("out/predictions.npz").unlink()
    with pytest.raises(InputError, match="cannot read the predictions"):
        load_report("out").predictions()
    assert cli("compare", "out").exit_code == 0
