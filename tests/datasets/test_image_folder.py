import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poolbench import InputError
from poolbench.datasets import decoding
from poolbench.datasets.cache import prepare
from poolbench.datasets.image_folder import ImageFolder

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
GREY = PICTURE[..., 0]


def save(*names):
    for number, name in enumerate(names):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PICTURE, number + 1)).resize((8 + number, 10)).save(Path("set", name))


def load(**params):
    return prepare(ImageFolder(path=Path("set").resolve(), size=8, **params), "source")


def upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("stored", "options", "seen"),
    [
        (GREY, {}, np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, {}, np.dstack([GREY] * 3)),
        (np.dstack([PICTURE, np.full_like(GREY, 255)]), {}, PICTURE),
        (np.dstack([PICTURE, np.zeros_like(GREY)]), {}, np.full_like(PICTURE, 255)),
        (np.rot90(PICTURE), upright(), PICTURE),
    ],
    ids=["grey", "16-bit", "opaque", "transparent", "rotated"],
)
def test_an_image_decodes_to_what_a_viewer_shows(stored, options, seen):
    Image.fromarray(stored).save("image.png", **options)
    np.testing.assert_array_equal(decoding.decode(Path("image.png"), 8, 3), seen)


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


CLEAN = "image,label\nx1.png,benign\nx2.png,malignant\nx3.png,benign\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace(".png", ""),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Lesions,\n,\n" + CLEAN + ",\n\n",
        CLEAN.partition("\n")[2],
        CLEAN.replace("x", "set\\x"),
        CLEAN.replace("x3.png,benign", '"X3.PNG","Benign."'),
        ",Label,Age,File Name\n0,benign,40,x3\n1,malignant,50,x2\n2,benign,60,x1\n",
        "image,benign,malignant\nx1,1.0,0.0\nx2,0.0,1.0\nx3,1.00E+00,0\n",
    ],
)
def test_a_label_table_as_people_save_it(text):
    save("x1.png", "x2.png", "x3.png")
    Path("labels.csv").write_bytes(text.encode())
    data = load(labels="labels.csv")
    assert (data.classes, data.labels()[0].tolist()) == (("benign", "malignant"), [0, 1, 0])


def test_numbered_files_are_not_confused_with_numbered_labels():
    save("0.png", "1.png", "2.png")
    Path("labels.csv").write_text("label,id\n1,0\n0,1\n1,2\n", encoding="utf-8")
    assert load(labels="labels.csv").labels()[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("x1", "gone").encode(), "labels.csv:2: no images .* 'gone.png'"),
        (CLEAN.replace("malignant", "").encode(), "labels.csv:3: the label is missing"),
        ((CLEAN + "x1.png,malignant\n").encode(), "labels.csv:5: .* another label"),
        (b"image,diagnosis,target\nx1,a,0\nx2,b,1\n", "set label_column .*diagnosis, target"),
        (CLEAN.replace("benign", "bénin").encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_label_table_names_the_cause(content, message):
    save("x1.png", "x2.png", "x3.png")
    Path("labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(labels="labels.csv")


def test_real_dermoscopy_images(real_data):
    data = prepare(ImageFolder(path=real_data / "skin", size=32), "source")
    assert (data.classes, np.bincount(data.labels()[0]).tolist()) == (("benign", "malignant"), [110, 90])
