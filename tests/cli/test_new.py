import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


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
