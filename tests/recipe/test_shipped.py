from importlib.util import find_spec

import jsonschema
import pytest

from poolbench.plugin.registry import Registry
from poolbench.recipe.document import read, shipped_recipes
from poolbench.recipe.plan import draft_plan
from poolbench.recipe.schema import recipe_schema


def one_of_each(value):
    """The last variant of each sweep."""
    if isinstance(value, dict):
        return {key: one_of_each(item) for key, item in value.items()}
    return one_of_each(value[-1]) if isinstance(value, list) else value


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_plans_and_a_shrunken_copy_trains(name, run, stripes, needs_weights):
    document = read(name)
    if "wavelet" in document.values["operators"] and not find_spec("poolbench_wavelets"):
        pytest.skip("install plugins/wavelets")
    plan = draft_plan(document)
    assert (list(document.problems.found), bool(plan.settings)) == ([], True)
    jsonschema.validate(document.values, recipe_schema(Registry()))

    small = {
        key: list(map(one_of_each, value)) if key in ("operators", "baselines") else one_of_each(value)
        for key, value in document.values.items()
    }
    changes = {"dataset": stripes(train=20, test=6, classes=2), "seeds": 1, "training.epochs": 1}
    changes["architecture.input_size"] = 67 if "alexnet" in name else 32
    changes |= {"evaluation.positive_class": "1", "split.folds": 2} if "skin" in name else {}
    if isinstance(small["architecture"], dict) and "model" in small["architecture"]:  # each variant takes seconds
        small |= {"operators": small["operators"][-2:-1], "baselines": small.get("baselines", [])[:1]}
        if small["architecture"].get("pretrained"):
            needs_weights(small["architecture"]["model"])
    if any(word in name for word in ("resnet", "deep-cnn", "alexnet")):  # each variant takes seconds
        small |= {"operators": small["operators"][-1:], "baselines": []}
    if "speedrun" in name:  # bfloat16 is slow on most CPUs
        changes["architecture.width"] = 4
    report = run(small, overrides=changes)
    assert report.trials
    assert [trial.error for trial in report.trials if trial.status != "ok"] == []
