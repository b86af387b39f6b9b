import inspect
import shutil

import pytest

from poolbench.operators import poolbench_operators
from poolbench.plugin.loading.source_scan import POOLBENCH
from poolbench.study import keys
from poolbench.study.built_in_source import source_of

OPERATORS = {each.name: each for each in poolbench_operators()}


@pytest.fixture
def edited(tmp_path):
    """A copy of the built-in operators in which a statement is added to one class or function."""

    def edited(definition):
        package = tmp_path / "poolbench"
        shutil.copytree(POOLBENCH / "operators", package / "operators")
        file = tmp_path.joinpath(*definition.__module__.split(".")).with_suffix(".py")
        source = inspect.getsource(definition)
        file.write_bytes(file.read_bytes().replace(source.encode(), f"{source}    edited = True\n".encode()))
        return package

    return edited


def changed_in(package):
    names = {name: [f"{each.__module__}.{each.__name__}"] for name, each in OPERATORS.items()}
    return {name for name, own in names.items() if source_of(own) != source_of(own, package)}


@pytest.mark.parametrize("name", ["t-max-avg", "alpha", "median", "s3pool"])
def test_an_edit_to_one_operator_changes_neither_its_neighbours_nor_the_engine(edited, name, monkeypatch):
    package, engine = edited(OPERATORS[name]), keys.engine_source()
    assert changed_in(package) == {name}
    monkeypatch.setattr(keys, "source_of", lambda names: source_of(names, package))
    assert keys.engine_source.__wrapped__() == engine


def test_an_edit_to_a_shared_function_changes_the_operators_that_use_it(edited):
    from poolbench.operators.soft import softmax_mean

    changed = changed_in(edited(softmax_mean))
    assert {"softpool", "universal"} <= changed
    assert not {"max", "median"} & changed
