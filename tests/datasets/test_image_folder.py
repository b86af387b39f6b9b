import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from poolbench import InputError
from poolbench.datasets.cache import prepare
from poolbench.datasets.image_folder import ImageFolder

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


def save(*names):
    for number, name in enumerate(names):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PICTURE, number + 1)).resize((8 + number, 10)).save(Path("set", name))


def load(**params):
    return prepare(ImageFolder(path=Path("set").resolve(), size=8, **params), "source")


def test_class_folders_with_mixed_sizes_and_stray_files():
    save("cat/a.png", "cat/more/b.JPG", "dog/c.bmp", "loose.png", ".ipynb_checkpoints/d.png", "__MACOSX/cat/e.png")
    for stray in ("cat/notes.txt", "cat/._a.png", "dog/Thumbs.db"):
        Path("set", stray).write_text("not an image", encoding="utf-8")
    data = load()
    assert (data.classes, data.counts, data.labels()[0].tolist()) == (("cat", "dog"), (3, 0, 0), [0, 0, 1])
    assert "passed over 2 files" in data.notes[0]


def test_a_class_may_be_called_test():
    save("control/1.png", "test/2.png")
    assert (load().classes, load().counts) == (("control", "test"), (2, 0, 0))


def test_the_users_own_split_is_kept_and_its_duplicates_are_named():
    save("Train/a/1.png", "Train/b/2.png", "valid/a/3.png", "test/b/4.png")
    shutil.copy("set/Train/b/2.png", "set/test/b/copy.png")
    data = load()
    assert data.counts == (2, 1, 2)
    assert "test/b/copy.png = Train/b/2.png" in data.notes[0]


def test_every_unreadable_image_is_named():
    save("a/fine.png", "b/cut.png")
    Path("set/b/cut.png").write_bytes(Path("set/b/cut.png").read_bytes()[:100])
    Path("set/b/empty.jpg").touch()
    Image.new("1", (10_001, 10_000)).save("set/b/huge.png")
    with pytest.raises(InputError, match=r"cut.png.*\n.*empty.jpg.*\n.*huge.png.*over the limit"):
        load()


def test_files_with_one_fault_share_one_message():
    save("a/fine.png", "b/fine.png")
    for number in range(30):
        Path(f"set/b/{number}.jpg").touch()
    with pytest.raises(InputError) as raised:
        load()
    [message] = raised.value.args
    assert "and 20 more (empty, or not an image)" in message


def test_an_image_over_the_limit_is_refused_without_being_decoded(monkeypatch):
    save("a/fine.png")
    Path("set/b").mkdir()
    Image.new("1", (20_000, 10_000)).save("set/b/huge.png")
    decoded, real = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image.size) or real(image))
    with pytest.raises(InputError, match=r"huge.png \(over the limit of 100,000,000 pixels"):
        load()
    assert set(decoded) == {(8, 10)}


def within(*folders, files=("a/1.png", "b/2.png")):
    return [f"{folder}/{file}" for folder in folders for file in files]


@pytest.mark.parametrize(
    ("names", "params", "counts", "note"),
    [
        (within("training_set", "test_set"), {}, (2, 0, 2), None),
        (within("TrainData", "val2017", "Testing"), {}, (2, 2, 2), None),
        (within("archive/train", "archive/test"), {}, (2, 0, 2), None),
        (within("training_set/training_set", "test_set"), {}, (2, 0, 2), None),
        (within("archive/images"), {}, (2, 0, 0), None),
        ([*within("train"), "test/A/3.png"], {}, (2, 0, 1), None),
        (within("a", "b", files=["train/1.png", "test/2.png"]), {}, (2, 0, 2), None),
        ([*within("seg_train", "seg_test"), "seg_pred/seg_pred/3.png"], {}, (2, 0, 2), "left out seg_pred"),
        ([*within("train"), "test1/3.png"], {}, (2, 0, 0), "left out test1, which has no class folders"),
        ([*within("train"), "test/unknown/3.png"], {}, (2, 0, 0), "left out test, which has no class folders"),
        (within("fold_0", "fold_1", "fold_2"), {}, (6, 0, 0), "which are the dataset's own groups"),
        (within("train/fold1", "train/fold2", "test"), {}, (4, 0, 2), None),
        (within("patient1", "patient2"), {}, (4, 0, 0), None),
        (within("a", "b", files=["patient1/1.png", "patient2/1.png"]), {}, (4, 0, 0), None),
        (within("lernen", "prüfen", "alt"), {"parts": {"train": "lernen", "test": "prüfen"}}, (2, 0, 2), "alt/a"),
        (within("north", "south"), {"class_level": 2}, (4, 0, 0), None),
        (within("a", "b", files=["in/1.png", "out/1.png"]), {"class_level": 1}, (4, 0, 0), None),
        (within("a", "b", files=["x.png", "x_mask.png", "x_mask_1.png"]), {}, (2, 0, 0), "4 segmentation masks"),
        (within("a", "b", files=["images/x.jpg", "masks/x.png"]), {}, (2, 0, 0), "2 segmentation masks"),
        (within("images", "masks"), {}, (2, 0, 0), "2 segmentation masks"),
    ],
)
def test_a_layout_gives_the_classes_and_parts_that_a_person_sees(names, params, counts, note):
    save(*names)
    data = load(**params)
    assert (data.classes, data.counts) == (("a", "b"), counts)
    assert [note in each for each in data.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (within("lernen", "prüfen"), r"lernen, prüfen hold the same folders \(a, b\).* class_level .* parts:"),
        ([*within("train"), "val/images/3.png"], "val has no class folders: sort"),
        (["train/1.png", "test/2.png"], "train needs a folder for each of at least 2 classes"),
        (within("train", "test", "extra"), "which part extra is"),
        (within("train", "train_augmented"), "train, train_augmented could each be the train set"),
        (within("fold1/train", "fold1/test", "fold2/train", "fold2/test"), "each hold a split of their own"),
        ([*within("train"), "test/x/1.png", "test/y/1.png"], r"\(x, y\) are not the training set's classes"),
    ],
)
def test_an_ambiguous_layout_gets_one_message_with_the_remedy(names, message):
    save(*names)
    with pytest.raises(InputError, match=message) as raised:
        load()
    assert len(raised.value.args) == 1


def test_a_class_may_be_called_train():
    save(*within("train", "test", files=["bus/1.png", "train/2.png"]))
    assert (load().classes, load().counts) == (("bus", "train"), (2, 0, 2))
    assert prepare(ImageFolder(path=Path("set/test").resolve()), "source").classes == ("bus", "train")


def test_folds_are_kept_whole():
    save(*within("fold_0", "fold_1", "fold_2"))
    assert load().groups("auto").tolist() == [0, 0, 1, 1, 2, 2]


def test_a_folder_called_mask_is_a_class_if_it_holds_photographs():
    save("mask/1.png", "other/1.png", "plain/1.png")
    assert load().classes == ("mask", "other", "plain")
    Image.fromarray(PICTURE[..., 0] > 128).save("set/mask/1.png")
    assert load().classes == ("other", "plain")


def test_real_dermoscopy_images(real_data):
    data = prepare(ImageFolder(path=real_data / "skin", size=32), "source")
    assert (data.classes, np.bincount(data.labels()[0]).tolist()) == (("benign", "malignant"), [110, 90])
