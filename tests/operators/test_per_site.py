import jsonschema
import pytest

from poolbench import InputError
from poolbench.plugin.registry import Registry
from poolbench.recipe.document import read
from poolbench.recipe.plan import draft_plan
from poolbench.recipe.schema import recipe_schema


def per_site(**sites):
    return {"name": "per-site", "sites": sites}


def test_lists_sweep_each_site_and_the_reported_recipe_gives_the_same_variants(recipe):
    recipe["operators"] = [per_site(pool1=["max", {"name": "avg-topk", "k": [2, 3]}], pool2="gem")]
    jsonschema.validate(recipe, recipe_schema(Registry()))
    plan = draft_plan(read(recipe))
    candidates = [variant for variant in plan.variants if variant.role == "candidate"]
    firsts = ["max", "avg-topk(k=2)", "avg-topk(k=3)"]
    assert [each.label for each in candidates] == [f"per-site(pool1={first}, pool2=gem)" for first in firsts]
    assert {each.sweep for each in candidates} == {"per-site(pool1=…, pool2=gem)"}
    assert draft_plan(read(plan.resolved())).variants[:3] == candidates


def test_each_site_gets_its_operator_and_the_others_keep_the_networks_own(run, recipe):
    recipe["operators"] = [per_site(pool1="gem", pool2="gem"), per_site(pool2="gem"), per_site(all="max", pool2="gem")]
    recipe |= {"baselines": ["gem"], "seeds": 1, "pool": {"size": 3}, "training": {"epochs": 1, "precision": "float64"}}
    both, second, spelled_out, gem = run(recipe, plain=True).trials
    assert (list(both.learned), list(second.learned)) == (["pool1.p", "pool2.p"], ["pool2.p"])
    assert both.metrics["loss"] == pytest.approx(gem.metrics["loss"], rel=1e-9)
    assert second.metrics["loss"] == pytest.approx(spelled_out.metrics["loss"], rel=1e-9)
    assert second.metrics["loss"] != pytest.approx(gem.metrics["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("sites", "message"),
    [({"pool3": "max"}, "per-site: no site 'pool3': did you mean pool"), ({"pool1": "gme"}, "unknown operator 'gme'")],
)
def test_a_wrong_site_or_operator_is_named(run, recipe, sites, message):
    with pytest.raises(InputError, match=message):
        run(recipe | {"operators": [per_site(**sites)]})
