import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poolbench import InputError
from poolbench.datasets.cache import prepare
from poolbench.datasets.image_folder import ImageFolder


def save(*names):
    random = np.random.default_rng(0)
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (4, 4), dtype=np.uint8)).save(Path("set", name))


def load(text=None, **params):
    if text:
        Path("labels.csv").write_bytes(text.encode())
    return prepare(ImageFolder(path=Path("set").resolve(), size=4, **{"labels": "labels.csv"} | params), "source")


def labels(data):
    return [data.classes[label] for label in data.labels()[0]]


def table(header, row, count=24):
    save(*(f"x{number:02}.png" for number in range(count)))
    return "\n".join([header, *(f"x{number:02},{row(number)}" for number in range(count))])


CLEAN = "image,label\nx1.png,benign\nx2.png,malignant\nx3.png,benign\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace(".png", ""),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", "   ").partition("\n")[2],
        "image,patient_id,fold,finding\nx1,1,0,benign\nx2,2,1,malignant\nx3,3,2,benign\n",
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
    data = load()
    assert (data.classes, data.labels()[0].tolist()) == (("benign", "malignant"), [0, 1, 0])


def test_numbered_files_are_not_confused_with_numbered_labels():
    save("0.png", "1.png", "2.png")
    Path("labels.csv").write_text("label,id\n1,0\n0,1\n1,2\n", encoding="utf-8")
    assert load().labels()[0].tolist() == [1, 0, 1]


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
        load()


def test_a_list_may_have_spaces_in_its_paths_and_labels():
    save("my dogs/a 1.png", "my dogs/b.png")
    assert labels(load("my dogs/a 1.png golden retriever\nmy dogs/b.png pug\n")) == ["golden retriever", "pug"]


def test_each_part_may_have_a_list_of_its_own():
    save("train/0.png", "train/1.png", "test/0.png")
    Path("more.txt").write_text("0.png 1\n", encoding="utf-8")
    data = load("0.png 0\n1.png 1\n", test_labels="more.txt")
    assert (data.counts, labels(data)) == ((2, 0, 1), ["0", "1", "1"])


def test_parts_come_from_a_column_of_any_name_and_unlabelled_test_rows_are_left_out():
    save("1.png", "2.png", "3.png", "4.png")
    data = load("file,Usage,kind\n1.png,Training,a\n2.png,Training,b\n3.png,val,a\n4.png,PublicTest,\n")
    assert data.counts == (2, 1, 0)
    assert "test images that have no label" in data.notes[0]


def test_a_table_without_labels_adds_groups_to_class_folders():
    save("a/1.png", "a/2.png", "b/3.png")
    data = load("file,patient_id\n1.png,7\n2.png,7\n3.png,8\n")
    assert (labels(data), data.groups("auto").tolist()) == (["a", "a", "b"], [0, 0, 1])


def test_a_name_without_a_folder_means_the_image_and_not_its_mask():
    save("images/p.jpg", "images/q.jpg", "masks/p.png", "masks/q.png")
    assert load("image,label\np,a\nq,b\n").metadata().names == ["images/p.jpg", "images/q.jpg"]


def test_rows_that_are_0_in_every_label_column_are_a_class():
    data = load(table("image_id,lesion_id,melanoma,keratosis", lambda n: f"L{n},{n % 3 == 0:.1f},{n % 3 == 1:.1f}"))
    assert labels(data) == ["melanoma", "keratosis", "none"] * 8


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_match_however_their_accents_are_stored(on_disk, in_table):
    save(*(unicodedata.normalize(on_disk, name) for name in ("é/lésion1.png", "é/lésion2.png")))
    assert labels(load(unicodedata.normalize(in_table, "file,label\né/lésion1.png,à\nlésion2,b\n"))) == ["à", "b"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("age", lambda n: 40 + n % 3 * 5),
        ("reading", lambda n: n % 4 / 2),
        ("reading", lambda n: f'"{n % 4},5"'),
        ("reading", lambda n: f"{n % 4} mm"),
        ("reading", lambda n: 100 + n % 12 * 7),
        ("target", lambda n: n * 3),
    ],
)
def test_measurements_are_never_taken_for_labels(column, value):
    with pytest.raises(InputError, match=f"labels.csv: {column} holds measurements"):
        load(table(f"image,{column}", value))


def test_numbers_may_be_classes():
    assert len(load(table("image,breed", lambda n: n % 12)).classes) == 12
    assert load(table("image,cdr", lambda n: n % 3 / 2), label_column="cdr").classes == ("0", "0.5", "1")


def test_rows_with_one_fault_share_one_message():
    text = table("image,label", lambda n: "ab"[n % 2] if n < 20 else "").replace("x0", "y0")
    with pytest.raises(InputError) as raised:
        load(text)
    gone, unlabelled = raised.value.args
    assert "labels.csv:2: no images" in gone
    assert "9 more rows" in gone
    assert "labels.csv:22: the label is missing (and so in 3 more rows)" in unlabelled


def test_one_hot_columns_can_be_named_among_others_and_a_bad_cell_is_found():
    text = table("image,age,cat,dog", lambda n: f"{n},{n % 2}e0,{1 - n % 2}")
    assert labels(load(text, label_column="cat, dog")) == ["dog", "cat"] * 12
    with pytest.raises(InputError, match=r"labels.csv:7: cat is NA: write 0 or 1"):
        load(table("image,cat,dog", lambda n: "NA,0" if n == 5 else f"{n % 2},{1 - n % 2}"))
