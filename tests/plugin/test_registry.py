import json
import re
import sys
from pathlib import Path

import pytest
import torch

import poolbench
from poolbench import InputError, create_operator
from poolbench.plugin.registry import Registry

OPERATOR = """
from poolbench.plugin import WindowOperator, hookimpl

class Range(WindowOperator):
    name = "range"
    citation = "A paper"
    gain: float = 1.0
    def reduce(self, window):
        return self.gain * (window.amax(-1) - window.amin(-1))

@hookimpl
def poolbench_operators():
    return [Range]
"""


@pytest.fixture
def install(write, tmp_path, monkeypatch):
    def install(package, source):
        write(f"site/{package}.py", source)
        write(f"site/{package}-2.5.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.5\n")
        write(f"site/{package}-2.5.dist-info/entry_points.txt", f"[poolbench]\nplugin = {package}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        sys.modules.pop(package, None)

    return install


def test_an_installed_plugin_is_listed_with_its_origin_and_gets_every_geometry(install, cli):
    install("good", OPERATOR)
    (entry,) = [
        each for each in json.loads(cli("list", "operators", "--json").stdout)["operators"] if each["name"] == "range"
    ]
    assert (entry["origin"], entry["version"], entry["citation"], entry["parameters"]["gain"]["default"]) == (
        "good",
        "2.5",
        "A paper",
        1,
    )
    pooled = create_operator("range", size=2, padding=1, gain=2)(torch.arange(9.0).view(1, 1, 3, 3))
    assert pooled.flatten().tolist() == [0, 2, 6, 8]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("raise SystemExit(3)", "SystemExit"),
        (OPERATOR + "POOLBENCH_API = 2", "plugin API 2, and this poolbench has 1"),
        (OPERATOR.replace("return [Range]", "return 1 / 0"), "ZeroDivisionError"),
        (OPERATOR.replace("[Range]", "[int]"), "not a subclass of Operator"),
        (OPERATOR.replace("poolbench_operators", "poolbench_operator"), "unknown hook"),
        (OPERATOR.replace("def reduce", "def reduced"), "does not define reduce"),
        (OPERATOR.replace("@hookimpl", ""), "offers nothing"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_broken_plugin_is_reported_and_harms_nothing_else(install, cli, source, cause):
    install("broken", source)
    listed = cli("list")
    assert (listed.exit_code, "t-max-avg" in listed.stdout) == (0, True)
    assert "the plugin broken did not load" in listed.stderr
    assert cause in listed.stderr
    assert create_operator("max")(torch.eye(2)[None, None]).item() == 1


def test_a_name_claimed_twice_is_an_error_that_names_both_packages(install):
    install("one", OPERATOR)
    install("two", OPERATOR)
    with pytest.raises(InputError, match=r"claimed by both (one and two|two and one)"):
        create_operator("range")
    assert Registry().find("operator", "max").origin.name == "poolbench"


def test_built_in_operators_and_architectures_import_only_what_a_plugin_can():
    for package in ("operators", "architectures"):
        files = list(Path(poolbench.__file__).with_name(package).glob("*.py"))
        imports = [re.findall(r"(?:from|import) (poolbench\S*)", file.read_text(encoding="utf-8")) for file in files]
        outside = {name for names in imports for name in names if not name.startswith(f"poolbench.{package}")}
        assert outside == {"poolbench.plugin"}
