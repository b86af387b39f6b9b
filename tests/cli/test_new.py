import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from poolbench.scaffold.pinning import pin_poolbench


@pytest.mark.parametrize("kind", ["operator", "architecture", "dataset"])
def test_a_new_package_installs_passes_its_tests_and_runs_its_recipe(cli, run, tmp_path, monkeypatch, kind):
    folder, site = tmp_path / f"my-{kind}", tmp_path / "site"
    assert cli("new", f"My_{kind}", "--kind", kind).exit_code == 0
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, folder], check=True)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", folder], env=os.environ | {"PYTHONPATH": str(site)}, check=True
    )
    monkeypatch.syspath_prepend(site)
    report = run(folder / "recipe.yaml", overrides={"seeds": 1, "training.epochs": 1, "split.subset": 200})
    assert (report.ok, report.environment.plugins) == (True, {f"poolbench-my-{kind}": "0.1.0"})


def test_the_workflow_installs_this_poolbench_from_committed_files_alone(cli, tmp_path):
    cli("new", "mine")
    workflow = Path("mine/.github/workflows/ci.yml").read_text(encoding="utf-8")
    assert not re.search(r"\b(vars|secrets)\.\w", workflow)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-compile", "--target", tmp_path / "site"]
    requirements = re.search(r"--requirement \S+", workflow)[0].split()
    subprocess.run([sys.executable, "-m", "pip", *install, *requirements], cwd="mine", check=True)
    code = "import poolbench.recipe.document as d; print(d.shipped_recipes()['quickstart'])"
    shown = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, text=True)
    assert Path(shown.strip()) == tmp_path / "site/poolbench/recipes/quickstart.yaml"
    assert (tmp_path / "site/bin/poolbench").exists()


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        (None, "poolbench==9"),
        (
            {"url": "https://example.org/p.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "poolbench @ git+https://example.org/p.git@abc",
        ),
    ],
)
def test_a_poolbench_that_ci_can_reach_is_pinned_by_name(write, tmp_path, monkeypatch, origin, requirement):
    write("site/poolbench-9.dist-info/METADATA", "Name: poolbench\nVersion: 9")
    if origin:
        write("site/poolbench-9.dist-info/direct_url.json", json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert pin_poolbench(tmp_path / "mine") == requirement


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint(cli, write):
    cli("new", "mine")
    documented = (
        (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8").split("```yaml\n")[1].split("```")[0]
    )
    done = subprocess.run(
        ["actionlint", "mine/.github/workflows/ci.yml", write("documented.yml", documented)],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("name", ["taken", "max", "9lives", "../escape"])
def test_new_overwrites_nothing_and_refuses_unusable_names(cli, write, name):
    kept = write("taken/README.md", "mine")
    assert cli("new", name).exit_code == 2
    assert kept.read_text(encoding="utf-8") == "mine"
