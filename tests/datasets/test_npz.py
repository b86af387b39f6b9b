import numpy as np
import pytest

from poolbench import InputError
from poolbench.datasets.cache import prepare
from poolbench.datasets.npz import Npz

X = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), dtype=np.uint8)
Y = np.arange(12) % 3


def load(name="data.npz", **arrays):
    np.savez(name, **arrays)
    return prepare(Npz(path=name), "source")


def parts(x=X, y=Y):
    return {"x_train": x[:9], "y_train": y[:9], "x_test": x[9:], "y_test": y[9:]}


@pytest.mark.parametrize(
    "arrays",
    [
        parts(y=Y[:, None].astype(np.uint8)),
        parts(y=np.eye(3)[Y]),
        parts(y=Y.astype(float)),
        parts(y=Y.astype(str)),
        parts(x=X.transpose(0, 3, 1, 2)),
        parts(x=X.astype(np.float32) / 255),
        parts(x=X.astype(np.float64)),
        parts(x=X.astype(np.uint16) * 257),
        {key.replace("x_", "X_"): value for key, value in parts().items()},
        {"train_images": X[:9], "train_labels": Y[:9, None], "test_images": X[9:], "test_labels": Y[9:, None]},
    ],
)
def test_every_usual_layout_gives_the_same_data(arrays):
    data = load(**arrays)
    assert data.digest == load("clean.npz", **parts()).digest
    np.testing.assert_array_equal(data.images(), X)


def test_a_medmnist_validation_set_is_kept():
    arrays = {
        f"{part}_{kind}": each[start : start + 4]
        for part, start in (("train", 0), ("val", 4), ("test", 8))
        for kind, each in (("images", X), ("labels", Y))
    }
    assert load(**arrays).counts == (4, 4, 4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (parts(x=np.where(np.arange(12)[:, None, None, None] == 4, np.nan, X)), "x_train: image 4 has NaN"),
        (parts(y=Y - 1), "label -1 is out of range"),
        (parts(y=np.append(Y[:-1], 7)), "out of range: the training images have no class 7"),
        ({**parts(), "classes": ["a", "b"]}, "label 2, out of the range 0…1"),
        ({**parts(), "y_train": Y[:8]}, "9 images but 8 labels"),
        (parts(y=Y / 2), "whole numbers"),
        ({**parts(), "x_test": X[9:] / 255}, "different ranges"),
        ({**parts(), "x_test": X[9:].astype(np.uint16) * 4}, "different ranges"),
        ({**parts(), "groups_train": Y[:4]}, "one group for each of 9 images"),
        (parts(x=X.reshape(12, -1)), "N×H×W"),
        ({**parts(), "x_test": X[9:, :5, :5]}, "one shape"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "both x_test and y_test"),
        ({"pictures": X}, "found pictures"),
        (parts(y=Y.astype(object)), "plain arrays"),
    ],
)
def test_unusable_arrays_are_named(arrays, message):
    with pytest.raises(InputError, match=message):
        load(**arrays)


@pytest.mark.parametrize(
    "groups",
    [
        {"groups_train": np.arange(9) // 2, "test_groups": np.arange(9, 12) // 2},
        {"groups": np.arange(12) // 2},
        {"patient_id": np.repeat(list("abcdef"), 2), "age": Y},
        {"train_patient_id": np.arange(9) // 2, "test_patient_id": np.arange(9, 12) // 2},
    ],
)
def test_an_archive_can_give_groups(groups):
    assert load(**parts(), **groups).groups("auto").tolist() == (np.arange(12) // 2).tolist()
