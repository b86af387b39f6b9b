import jsonschema
import pytest

from poolbench import InputError
from poolbench.plugin.registry import Registry
from poolbench.recipe.document import parse_override, read
from poolbench.recipe.plan import draft_plan
from poolbench.recipe.schema import recipe_schema

BASE = "dataset: digits\narchitecture: lenet5\noperators: [alpha]\n"


def plan(source, *overrides):
    document = read(source, dict(map(parse_override, overrides)))
    found = draft_plan(document)
    document.problems.stop_if_any()
    return found


def test_defaults_are_filled_in(write):
    recipe = plan(write("study.yaml", BASE)).resolved()
    assert (recipe["name"], recipe["seeds"], recipe["validation"]) == ("study", "auto", 0.1)
    assert [entry["name"] for entry in recipe["baselines"]] == ["max", "avg", "t-max-avg", "avg-topk"]
    assert recipe["baselines"][2] == {"name": "t-max-avg", "k": None, "threshold": 0.7, "condition": "max"}


SWEPT = """
    dataset: [digits, {name: digits, size: 16}]
    architecture: {name: [lenet5, simple-cnn], dropout: [0, 0.5]}
    pool: {size: [2, 3], sites: [[pool1], [pool1, pool2]]}
    training: {learning_rate: [0.1, 0.01], l2: [null, {layer: dense1}]}
    operators: [{name: t-max-avg, k: [2, 3], condition: [max, all]}, {name: spp, levels: [1, 2]}]
    baselines: max
    seeds: [7, 9]
"""


def test_a_list_sweeps_any_field_but_one_that_takes_a_list(write):
    found = plan(write("study.yaml", SWEPT))
    assert (len(found.settings), len(found.variants) * len(found.study.seeds)) == (2**7, 6 * 2)
    labels = [variant.label for variant in found.variants]
    assert labels[3:] == ["t-max-avg(k=3, condition=all)", "spp(levels=[1,2])", "max"]
    assert next(iter(found.settings)).startswith("digits lenet5 dataset.size=32 dropout=0.0 pool.size=2")


def test_a_resolved_recipe_is_a_recipe_for_the_same_study(write):
    found = plan(write("study.yaml", SWEPT))
    again = plan(found.resolved())
    assert again.settings == found.settings
    assert [(c.label, c.sweep) for c in again.variants] == [(c.label, c.sweep) for c in found.variants]


def test_a_recipe_as_people_type_it(tmp_path, write, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = "\ufeffdataset: {name: NPZ, path: ~/my data.npz}\r\narchitecture: LeNet5\r\n"
    typed += "operators: [T-Max-Avg, Avg_TopK]\r\n"
    (tmp_path / "a.yaml").write_bytes(
        f"{typed}training: {{learning_rate: 1e-3, optimizer: AdamW, restore_best: no}}".encode()
    )
    clean = "name: a\ndataset: {name: npz, path: my data.npz}\narchitecture: lenet5\noperators: [t-max-avg, avg-topk]\n"
    clean += "training: {learning_rate: 0.001, optimizer: adamw, restore_best: false}"
    assert plan(tmp_path / "a.yaml").resolved() == plan(write("b.yaml", clean)).resolved()


def test_paths_start_from_the_recipe_but_on_the_command_line_from_the_working_folder(write, tmp_path):
    path = write("sub/study.yaml", BASE.replace("digits", "{name: npz, path: x.npz}"))
    paths = [next(iter(each.settings.values())).dataset.path for each in (plan(path), plan(path, "dataset.path=x.npz"))]
    assert paths == [tmp_path / "sub" / "x.npz", tmp_path / "x.npz"]


def test_overrides_reach_into_names_and_lists(write):
    changes = ["architecture.dropout=0.5", "operators.0.alpha=[0.1, 0.2]", "baselines.3.k=3", "training.epochs=3"]
    recipe = plan(write("study.yaml", BASE), *changes).resolved()
    found = recipe["architecture"]["dropout"], recipe["operators"][0]["alpha"], recipe["baselines"][3]["k"]
    assert (*found, recipe["training"]["epochs"]) == (0.5, [0.1, 0.2], 3, 3)


def test_all_problems_come_together_each_with_its_line(write):
    text = """
        dataset: digits
        architecture: lenet5
        operators:
          - tmax-avg
          - name: alpha
            alpha:
              - 0.5
              - 1.5
        seeds: [1, 2, 1]
        training: {epoch: 3, batch_size: 0}
        dataset: mnist
    """
    with pytest.raises(InputError) as caught:
        plan(write("study.yaml", text), "validation=2")
    for expected in [
        "study.yaml:4: unknown operator 'tmax-avg': did you mean t-max-avg?",
        "study.yaml:8: alpha: alpha = 1.5: should be less than or equal to 1",
        "study.yaml:9: seeds = [1, 2, 1]: the seed 1 is repeated",
        "study.yaml:10: training: unknown key 'epoch': did you mean epochs?",
        "study.yaml:10: training: batch_size = 0",
        "study.yaml:11: duplicate key dataset, already given on line 1",
        "--set validation: validation = 2",
    ]:
        assert expected in str(caught.value)


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        (BASE + "training:\n\tepochs: 3", "study.yaml:5: .*spaces, not tabs"),
        (BASE + "training: {epochs: true}", "give a number"),
        (BASE + "training: {learning_rate: .nan}", "finite"),
        (BASE + "training: {optimizer: adamm}", "did you mean adam"),
        (BASE + "pool: {size: []}", "sweeps nothing"),
        (BASE + "pool: {size: [2, 2]}", "twice"),
        (BASE + "baselines: [alpha]", "cannot differ from itself"),
        (BASE + "validation: 0\ntraining: {early_stopping: 2}", "need validation data"),
        (BASE + "metric: positive_f1", "needs evaluation.positive_class"),
        (BASE + "plugins: [gone.py]", "no plugin file"),
        (BASE + "name: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("dataset: digits", "architecture is missing"),
        (BASE + "#" * 100_000, "100,000 bytes"),
        (BOMB, "aliases expand"),
        ("a: &a [*a]", "nests over"),
        (BASE + "seeds: 1000000000", "study.yaml:4: seeds multiplies the trials by 1,000,000,000, and over 100,000"),
        (
            BASE + "training: {epochs: &n [1,2,3,4,5,6,7,8,9,10,11,12,13,14,15], batch_size: *n, learning_rate: *n}",
            "training.epochs multiplies the trials by 15, and over 100,000 trials",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_unusable_recipes_name_the_cause(write, text, message):
    with pytest.raises(InputError, match=message):
        plan(write("study.yaml", text))


def test_the_schema_accepts_sweeps_and_refuses_unknown_keys(write):
    validator = jsonschema.Draft202012Validator(recipe_schema(Registry()))
    validator.check_schema(validator.schema)
    recipe = plan(write("study.yaml", SWEPT)).resolved()
    validator.validate(recipe)
    for wrong in ({"trainig": {}}, {"operators": [{"name": "alpha", "alpha": [0.5, 2]}]}, {"dataset": "npz"}):
        assert not validator.is_valid(recipe | wrong)


def test_no_break_spaces_from_a_web_page_are_spaces_except_within_a_name(write):
    text = "name: my study\ndataset: digits \narchitecture: lenet5\noperators: [alpha, lp]\ntraining:\n  epochs: 3"
    pasted = plan(write("pasted.yaml", text.replace(" ", "\u00a0"))).resolved()
    assert pasted == plan(write("clean.yaml", text)).resolved() | {"name": "my\u00a0study"}
