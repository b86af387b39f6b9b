import numpy as np
import pytest
from scipy.special import log_softmax

from poolbench.training.influence import of_class_rates
from poolbench.training.metrics import measure


def with_class_1(scores, labels):
    """Measured with 1 as the positive class."""
    found = measure(scores, labels)
    found.metrics.update(
        {f"positive_{name}": getattr(found.classes[1], name) for name in ("precision", "recall", "f1")}
    )
    found.influences.update(of_class_rates(labels, found.predicted, 6, positive=1))
    return found


def test_each_metrics_influences_are_those_of_the_jackknife():
    random = np.random.default_rng(0)
    labels = random.choice(6, 300, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1])
    scores = log_softmax(random.normal(size=(300, 6)) + np.eye(6)[labels], axis=1)
    whole, some = with_class_1(scores, labels), range(0, 300, 4)
    without = [with_class_1(np.delete(scores, image, 0), np.delete(labels, image)).metrics for image in some]
    assert whole.influences.keys() == whole.metrics.keys()
    for name, value in whole.metrics.items():
        changes = np.array([value - each[name] for each in without])
        assert whole.influences[name][some] == pytest.approx(changes, abs=0.06 * np.abs(changes).max()), name
