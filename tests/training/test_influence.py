import numpy as np
import pytest
from scipy.special import log_softmax

from poolbench.training.metrics import measure


def test_each_metrics_influences_are_those_of_the_jackknife():
    random = np.random.default_rng(0)
    labels = random.choice(6, 300, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1])
    scores = log_softmax(random.normal(size=(300, 6)) + np.eye(6)[labels], axis=1)
    whole, some = measure(scores, labels, positive=1), range(0, 300, 4)
    without = [measure(np.delete(scores, image, 0), np.delete(labels, image), 1).metrics for image in some]
    assert whole.influences.keys() == whole.metrics.keys()
    for name, value in whole.metrics.items():
        changes = np.array([value - each[name] for each in without])
        assert whole.influences[name][some] == pytest.approx(changes, abs=0.06 * np.abs(changes).max()), name
