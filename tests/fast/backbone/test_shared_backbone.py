"""A frozen backbone is computed once, and changes no result."""

import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from poolbench.errors import StorageError

MODELS = """
    import torch
    import torch.nn.functional as F
    from torch import nn


    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
            self.pool, self.side = nn.MaxPool2d(2), nn.Conv2d(8, 8, 2, 2)

        def forward(self, x):
            return self.pool(self.norm(self.conv(x)).relu()) + self.side(x)


    class Net(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.stem, self.block = nn.Conv2d(1, 8, 7, 2), Block()
            self.drop, self.fc = nn.Dropout(0.3), nn.Linear(8, num_classes)

        def features(self, x):
            return self.block(self.stem(x)[:, :, 1:, 1:])

        def forward(self, x):
            torch._assert(x.dim() == 4, "as in torchvision's transformers")
            x = F.adaptive_avg_pool2d(self.features(x), 1)
            return self.fc(self.drop(x.view(x.size(0), -1)))


    class Noisy(Net):
        def features(self, x):
            return self.block(F.dropout(self.stem(x)[:, :, 1:, 1:], 0.5, self.training))


    class Centred(Net):
        def features(self, x):
            return super().features(x - x.mean(0))


    class LargeBatches(Net):
        def forward(self, x):
            return super().forward(x) * (2 if len(x) >= 16 else 1)
"""
IMAGES = 135


@pytest.fixture
def study(recipe, write):
    write("model.py", MODELS)

    def study(model="Net", freeze=True, **changes):
        architecture = {"name": "module", "source": f"model.py:{model}", "freeze": freeze}
        own = {"architecture": architecture, "pool": {"sites": "head"}, "operators": ["gem"], "baselines": ["max"]}
        return recipe | own | {"seeds": 1, "training": {"epochs": 2, "precision": "float64"}} | changes

    return study


@pytest.fixture
def stem_images(monkeypatch):
    """The sizes of the batches that the model's first convolution gets."""
    seen, convolve = [], torch.nn.Conv2d._conv_forward

    def counting(self, x, *weights):
        if self.kernel_size == (7, 7):
            seen.append(len(x))
        return convolve(self, x, *weights)

    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", counting)
    return seen


def served(report):
    return [operator.fast_paths["backbone"] for operator in report.settings[0].operators]


def assert_agree(fast, plain):
    assert [trial.error for trial in (*fast.trials, *plain.trials) if trial.status != "ok"] == []
    for one, other in zip(fast.trials, plain.trials, strict=True):
        assert {**one.metrics, "seconds": 0} == pytest.approx({**other.metrics, "seconds": 0}, rel=1e-9)
        assert [each.train_loss for each in one.history] == pytest.approx(
            [e.train_loss for e in other.history], rel=1e-9
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"operators": ["gem", "avg-max", "stochastic", "simpool"], "evaluation": {"noise": 0.1}},
        {"augment": {"flip": True, "crop": 2}},
        {"normalize": "channel", "baselines": []},
        {"pool": {"sites": "all"}, "baselines": []},  # the first site lies beside a second branch
        {"freeze": ["stem", "block.conv"], "baselines": []},
        {"model": "Noisy", "baselines": []},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_results_are_those_of_a_plain_run(study, run, changes):
    fast = run(study(**changes))
    assert set(served(fast)) == {None}
    assert_agree(fast, run(study(**changes), plain=True))


def test_a_transformers_class_token_and_patches_come_from_the_same_features(study, run, tmp_path):
    args = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8}
    architecture = {"name": "timm", "model": "vit_tiny_patch16_224", "args": args, "input_size": 32, "freeze": True}
    recipe = study(architecture=architecture, operators=["class-token"], baselines=["avg-topk"])
    fast = run(recipe)
    assert (served(fast), len(list(tmp_path.glob("cache/features/*/rows")))) == ([None, None], 1)
    assert_agree(fast, run(recipe, plain=True))


@pytest.mark.parametrize(
    ("model", "reason"), [("Centred", "other features in another batch"), ("LargeBatches", "differed")]
)
def test_a_model_that_depends_on_its_batch_runs_whole_and_the_report_says_why(study, run, model, reason):
    fast = run(study(model, baselines=[]))
    assert reason in served(fast)[0]
    assert any(reason in note for note in fast.notes)
    assert_agree(fast, run(study(model, baselines=[]), plain=True))


def test_each_image_is_computed_once_for_all_operators_seeds_and_later_studies(study, run, stem_images):
    """Audits and trial batches take up to 3 images, but for one full batch."""
    run(study(seeds=2))
    assert sum(count for count in stem_images if count > 3) == IMAGES + 16
    stem_images.clear()
    run(study(operators=["lse"], baselines=[], seeds=[5]), store="another")
    assert [count for count in stem_images if count > 3] == []


def test_with_augmentation_it_runs_once_a_batch_for_the_whole_cohort(study, run, stem_images):
    report = run(study(augment={"flip": True}, operators=["gem", "avg-max", "attention"], validation=0))
    sizes = report.settings[0].sizes
    audited = 2 * 2 * 16  # for each of two widths of the classifier, a full batch on both sides of the audit
    assert sum(count for count in stem_images if count > 3) == audited + 2 * sizes["train"] + sizes["test"]


def test_only_the_images_of_a_subset_are_computed(study, run, stem_images):
    run(study(split={"subset": 30, "test_subset": 10}, baselines=[]))
    assert sum(count for count in stem_images if count > 3) == 16 + 30 + 10


def test_kept_weights_hold_no_copy_of_the_backbone(study, run):
    for plain in (False, True):
        report = run(study(baselines=[], execution={"keep_weights": True}), plain=plain)
        with np.load(Path(".poolbench", report.trials[0].weights)) as kept:
            assert "model.fc.weight" in kept
            assert not any(name.endswith(("stem.weight", "conv.weight")) for name in kept)


def test_features_that_were_damaged_or_left_unfinished_do_not_reach_a_result(study, run, tmp_path):
    first = run(study(baselines=[]))
    (rows,) = tmp_path.glob("cache/features/*/rows")
    whole = rows.read_bytes()
    rows.write_bytes(whole[: len(whole) // 2])
    assert_agree(run(study(baselines=[]), store="second"), first)
    assert rows.read_bytes() == whole
    rows.write_bytes(bytes(len(whole)))
    assert_agree(run(study(baselines=[]), store="third"), first)


def test_the_size_is_stated_first_and_features_that_do_not_fit_are_refused(study, run, cli, write, monkeypatch):
    done = cli("run", write("r.yaml", repr(study()).replace("True", "true")), "--dry-run")
    assert f"features of {IMAGES} images take 311.0 kB" in " ".join(done.output.split())  # 8×6×6 values of 8 bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(200_000))
    with pytest.raises(StorageError, match=r"need 311.0 kB, .* 200.0 kB free: make room, set POOLBENCH_CACHE"):
        run(study())
