import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from poolbench import InputError, load_model, load_report

COUNTING = """
from torch import nn

class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return nn.functional.max_pool2d(x, 2) * (1 + self.steps / 4)
"""


@pytest.fixture
def kept(recipe):
    return recipe | {"baselines": [], "seeds": 1, "training": {"epochs": 1}, "execution": {"keep_weights": True}}


def held_out(recipe):
    with np.load(recipe["dataset"]["path"]) as arrays:
        return torch.from_numpy(arrays["x_test"])[:, None] / 255


def assert_as_in_the_study(shares, recorded):
    assert shares.argmax(1).tolist() == recorded.predicted.tolist()
    np.testing.assert_allclose(shares.amax(1).detach(), recorded.confidence, atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"normalize": "channel", "operators": ["gem"]},
        {"normalize": "symmetric", "operators": ["t-max-avg"], "training": {"epochs": 1, "precision": "float64"}},
        {"operators": [{"name": "module", "source": "pool.py:Annealed"}]},
        {"operators": ["stochastic"], "architecture": {"name": "lenet5", "input_size": 20}},
    ],
)
def test_kept_weights_predict_as_in_the_study_without_the_data(run, kept, trained, write, change):
    write("pool.py", COUNTING)
    report, images = run(kept | change, out="out"), held_out(kept)
    Path(kept["dataset"]["path"]).unlink()
    trained.clear()
    state, model = torch.get_rng_state(), load_model("out")
    assert (trained, model.training, model.classes) == ([], False, ["0", "1", "2"])
    assert torch.equal(state, torch.get_rng_state())
    assert_as_in_the_study(model(images).softmax(1), report.predictions()[0])


def test_without_weights_the_best_seed_on_validation_is_trained_again_once(run, recipe, trained, numbers, capsys):
    recipe |= {"seeds": 3, "baselines": ["max"], "tune": {"learning_rate": [0.0001, 0.003]}}
    report = run(recipe)
    place = [place for place, trial in enumerate(report.trials) if trial.label == "alpha"][1]
    for each, trial in enumerate(report.trials):
        trial.validation["accuracy"], trial.metrics["accuracy"] = (0.9, 0.1) if each == place else (0.5, 1.0)
    stored = {path: path.read_bytes() for path in Path(".poolbench/trials").iterdir()}
    trained.clear()
    for _ in range(2):
        assert_as_in_the_study(load_model(report, "alpha")(held_out(recipe)).softmax(1), report.predictions()[place])
    assert [(trial.variant.label, trial.seed) for cohort in trained for trial in cohort.trials.values()] == [
        ("alpha", 1)
    ]
    assert " ".join(capsys.readouterr().err.split()).count("that one trial is trained again") == 1
    assert stored == {path: path.read_bytes() for path in Path(".poolbench/trials").iterdir()}


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 4)])
def test_predict_reads_files_as_the_study_did(cli, write, kept, dtype, gain):
    random = np.random.default_rng(0)
    for number in range(40):
        path = Path("project/images", "test" if number < 8 else "train", ["=cat", "class"][number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(((random.integers(0, 100, (30, 50)) + 3 * number + 20) * gain).astype(dtype)).save(path)
    kept |= {"dataset": {"name": "image-folder", "path": "images", "size": 28, "resize": "pad"}, "execution": {}}
    kept |= {"architecture": {"name": "lenet5", "output": "sigmoid"}}
    assert cli("run", write("project/study.yaml", json.dumps(kept)), "--out", "out").exit_code == 0
    header, *rows = csv.reader(io.StringIO(cli("predict", "out", "project/images/test").stdout))
    assert header == ["file", "class", "'=cat", "class"]
    assert rows[0][0] == str(Path("project/images/test/=cat/0.png"))
    shares = torch.tensor([list(map(float, row[2:])) for row in rows])
    assert [row[1] for row in rows] == [header[2 + each] for each in shares.argmax(1)]
    assert_as_in_the_study(shares, load_report("out").predictions()[0])


def test_exported_files_run_without_poolbench_and_match(run, cli, kept):
    change = {"operators": ["t-max-avg"], "normalize": "channel", "architecture": {"name": "lenet5", "input_size": 20}}
    report, images = run(kept | change, out="out"), held_out(kept)
    for name in ("m.pt2", "m.onnx"):
        assert cli("export", "out", "--operator", "t-max-avg", "--output", name).exit_code == 0
        assert str(Path(__file__).parents[2]).encode() not in Path(name).read_bytes()
    session = onnxruntime.InferenceSession("m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["0", "1", "2"]
    np.save("x.npy", images)
    code = "import sys; sys.modules['poolbench'] = None; import numpy as n, torch as t;"
    code += "n.save('y.npy', t.export.load('m.pt2').module()(t.tensor(n.load('x.npy'))).detach())"
    subprocess.run([sys.executable, "-c", code], check=True)
    for logits in (np.load("y.npy"), session.run(None, {"pixels": images.numpy()})[0]):
        assert_as_in_the_study(torch.from_numpy(logits).softmax(1), report.predictions()[0])


def test_a_study_of_objects_gives_a_model_later_from_its_recipe(run, kept, monkeypatch):
    recipe = kept | {"operators": [torch.nn.AvgPool2d]}
    report = run(recipe, out="out")
    monkeypatch.setattr("poolbench.study.origins._plans", {})  # as in a new session
    with pytest.raises(InputError, match="give it again as the recipe"):
        load_model("out")
    assert_as_in_the_study(load_model("out", recipe=recipe)(held_out(kept)).softmax(1), report.predictions()[0])


def test_changed_code_or_data_and_unknown_names_are_refused(run, cli, kept, write, stripes):
    write("pool.py", COUNTING)
    run(kept | {"operators": ["alpha", {"name": "module", "source": "pool.py:Annealed"}]}, out="out")
    write("pool.py", COUNTING.replace("/ 4", "/ 40"))
    with pytest.raises(InputError, match=r"pool\.py has changed"):
        load_model("out", "module")
    assert "did you mean alpha" in cli("predict", "out", "pool.py", "--operator", "alpah").stderr
    assert "pool.py (empty, or not an image)" in cli("predict", "out", "pool.py", "--operator", "alpha").stderr
    assert ".pt2 or .onnx" in cli("export", "out", "--output", "model.h5").stderr
    shutil.rmtree(".poolbench/weights")
    stripes(test_seed=5)
    with pytest.raises(InputError, match="the data has changed"):
        load_model("out", "alpha")
