"""Pretrained weights, freezing, and the backbone's own learning rate."""

import functools
import http.server
import threading

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from poolbench.architectures.resnet import ResNet18
from poolbench.architectures.timm_models import TimmModel
from poolbench.architectures.torchvision_models import TorchvisionModel
from poolbench.architectures.user_module import ModuleArchitecture
from poolbench.errors import InputError
from poolbench.fast.buffered_model import BufferedModel
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.network.random_streams import CPU
from poolbench.operators.heads import AvgMax, ClassToken
from poolbench.operators.standard import Avg
from poolbench.recipe.sections import Pool, Training
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

MODEL = """
    from torch import nn


    def net(num_classes):
        stage = lambda before: nn.Sequential(nn.Conv2d(before, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        return nn.Sequential(stage(1), stage(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes))
"""
MEAN, STD = (torch.tensor(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def spec(architecture, operator=None, classes=3, channels=3):
    side = architecture.input_size or 32
    return NetworkSpec(architecture, Pool(sites="head"), operator or Avg(), (channels, side, side), classes)


@pytest.fixture
def small(write, tmp_path):
    """Makes the architecture of a small model whose weights, for 7 classes, are in net.pt."""
    source = f"{write('model.py', MODEL)}:net"
    torch.save(ModuleArchitecture(source=source).build(1, 7).state_dict(), "net.pt")
    return lambda **options: ModuleArchitecture(source=source, **{"pretrained": tmp_path / "net.pt", **options})


@pytest.mark.parametrize(
    ("name", "operator"), [("resnet18.a1_in1k", Avg()), ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", ClassToken())]
)
@torch.no_grad()
def test_timms_weights_bring_their_size_and_normalisation_and_give_timms_logits(name, operator, needs_weights):
    needs_weights(name)
    architecture = TimmModel(model=name, pretrained=True)
    oracle = timm.create_model(name, pretrained=True).eval()
    config, images = timm.data.resolve_model_data_config(oracle), torch.rand(1, 3, 224, 224)
    assert architecture.input_size == 224
    expected = oracle(torchvision.transforms.Normalize(config["mean"], config["std"])(images))
    found = assemble(spec(architecture, operator, 1000), 0).model(images)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def served_weights(tmp_path, monkeypatch):
    """torchvision's address for ResNet-18's weights is on this machine, and serves `tmp_path`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/resnet18.pth"
        monkeypatch.setattr(torchvision.models.ResNet18_Weights.DEFAULT.value, "url", url)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@torch.no_grad()
def test_torchvisions_weights_are_downloaded_and_a_failure_says_what_to_do(served_weights):
    with pytest.raises(InputError, match=r"cannot download .* fetch http://127.0.0.1.* set pretrained to that file"):
        ResNet18(pretrained=True).weights()
    oracle, images = torchvision.models.resnet18().eval(), torch.rand(2, 1, 64, 64)
    torch.save(oracle.state_dict(), "resnet18.pth")
    assert ResNet18(pretrained=True).input_size == 224
    for kind in (ResNet18, functools.partial(TorchvisionModel, model="resnet18")):
        network = assemble(spec(kind(pretrained=True, input_size=64), classes=1000, channels=1), 0)
        torch.testing.assert_close(network.model(images), oracle((images - MEAN) / STD), atol=1e-4, rtol=1e-4)


def test_a_file_gives_the_backbone_and_the_seed_gives_a_classifier_for_other_classes(small, tmp_path):
    saved = torch.load("net.pt")
    save_file({f"module.{name}": each for name, each in saved.items()}, "parallel.safetensors")
    torch.save({"epoch": 3, "state_dict": saved}, "checkpoint.pth")
    files = ["net.pt", "parallel.safetensors", "checkpoint.pth"]
    models = [assemble(spec(small(pretrained=tmp_path / f), channels=1), seed).layers for seed, f in enumerate(files)]
    assert all(torch.equal(model[1][0].weight, saved["1.0.weight"]) for model in models)
    assert not torch.equal(models[0][4].weight, models[1][4].weight)


def test_a_model_that_checks_the_version_of_its_weights_takes_them(tmp_path):
    saved = torchvision.models.mnasnet0_5(num_classes=7).state_dict()
    save_file(saved, "mnasnet.safetensors")
    architecture = TorchvisionModel(model="mnasnet0_5", pretrained=tmp_path / "mnasnet.safetensors", input_size=64)
    assert torch.equal(assemble(spec(architecture), 0).layers.layers[0].weight, saved["layers.0.weight"])


class Marker:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0.0.weight": Marker()}, "not a file of plain tensors"),
        ({"0.0.weight": torch.ones(9, 1, 3, 3)}, r"0.0.weight, of shape \(4, 1, 3, 3\), is \(9, 1, 3, 3\) there"),
        ([1, 2], "holds no state_dict"),
    ],
)
def test_a_file_that_is_not_the_models_weights_is_refused_and_runs_no_code(small, tmp_path, content, message):
    torch.save(content, "net.pt")
    with pytest.raises(InputError, match=message):
        assemble(spec(small(), channels=1), 0)
    assert not (tmp_path / "unpickled").exists()


def moves(architecture, make_model=PlainModel, operator=None, **training):
    """How far one step of Adam, which moves each weight by the learning rate, moves each tensor."""
    trial = TrialState(spec(architecture, operator, channels=1), Training(**training), 0, CPU)
    before = {name: each.clone() for name, each in trial.network.layers.state_dict().items()}
    model = make_model(trial)
    model.start_epoch(0)
    model.step(torch.rand(4, 1, 32, 32), torch.eye(3)[[0, 1, 2, 0]])
    return {name: float((each - before[name]).abs().max()) for name, each in trial.network.layers.state_dict().items()}


@pytest.mark.parametrize(("freeze", "training"), [(True, {"4"}), (("0",), {"1", "4"}), (False, {"0", "1", "4"})])
def test_frozen_stages_keep_their_weights_and_their_batchnorm_statistics(small, freeze, training):
    moved = {
        name for name, distance in moves(small(freeze=freeze), operator=AvgMax(), weight_decay=0.1).items() if distance
    }
    assert {name.partition(".")[0] for name in moved} == training
    assert ("1.1.running_mean" in moved) == ("1" in training)


def test_an_unknown_stage_gets_a_suggestion():
    with pytest.raises(InputError, match="no stage 'layer_1': did you mean layer1"):
        assemble(spec(ResNet18(freeze=["layer_1"])), 0)


@pytest.mark.parametrize(
    "make_model", [PlainModel, lambda trial: BufferedModel([trial], [])], ids=["plain", "buffered"]
)
@pytest.mark.parametrize(
    ("options", "given", "rate"), [({}, None, 1e-4), ({}, 3e-5, 3e-5), ({"pretrained": False}, None, 1e-3)]
)
def test_the_backbone_has_a_learning_rate_of_its_own(small, make_model, options, given, rate):
    moved = moves(small(**options), make_model, learning_rate=1e-3, backbone_learning_rate=given)
    assert (moved["1.0.weight"], moved["4.weight"]) == pytest.approx((rate, 1e-3), rel=0.01)


def test_other_weights_in_the_same_file_are_another_trial(small, run, recipe, trained):
    recipe |= {"architecture": {"name": "module", "source": "model.py:net", "pretrained": "net.pt"}, "seeds": 1}
    recipe |= {"baselines": [], "training": {"epochs": 1}}
    for count in (1, 1):
        assert (run(recipe).ok, len(trained)) == (True, count)
    torch.save({name: each + 1 for name, each in torch.load("net.pt").items()}, "net.pt")
    assert (run(recipe).ok, len(trained)) == (True, 2)


def test_images_are_not_normalised_twice(run, recipe):
    with pytest.raises(InputError, match="normalises the images itself"):
        run(recipe | {"architecture": {"name": "resnet18", "pretrained": True}, "normalize": "channel"})
