import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from poolbench.datasets.cache import decode, prepare
from poolbench.datasets.npz import Npz
from poolbench.plugin import Data, Part

X = np.arange(12 * 16, dtype=np.uint8).reshape(12, 4, 4)
Y = np.arange(12) % 3


def load(x=X):
    np.savez("data.npz", x=x, y=Y)
    return prepare(Npz(path="data.npz"), "source")


def test_the_digest_of_8_bit_data_is_the_one_that_older_reports_hold():
    assert load().digest == "b3c4b16ca6060caa6e358fff688c14ef"


def test_data_is_decoded_once_and_again_when_its_file_changes():
    first, said = load(), []
    assert prepare(Npz(path="data.npz"), "source", said.append) == first
    assert said == []
    assert load(255 - X).digest != first.digest


@pytest.mark.parametrize("was_cached", [False, True])
def test_outdated_data_is_removed_but_not_while_it_is_in_use(was_cached):
    used = load()
    if was_cached:
        used = prepare(Npz(path="data.npz"), "source")
    folder = used.folder
    load(X + 1)
    np.testing.assert_array_equal(used.images()[..., 0], X)
    del used
    load(X + 2)
    assert not folder.exists()


def test_another_process_keeps_its_data_until_it_is_killed():
    folder = load().folder
    code = f"import pathlib, poolbench.leases as l; l.lease(pathlib.Path({str(folder)!r}), l); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        load(X + 1)
        assert (folder / "images").exists()
        other.kill()
    load(X + 2)
    assert not folder.exists()


def test_one_image_under_two_labels_is_counted_and_a_pair_is_named():
    [note] = decode(Data(["a", "b"], Part(X[[0, 1, 2, 0, 1, 3]], [0, 0, 0, 1, 1, 1]), names=list("uvwxyz"))).notes
    assert "2 images appear under more than one label, such as u (a) = x (b)" in note


def test_a_class_name_can_be_typed_however_its_accents_were_stored():
    assert decode(Data([unicodedata.normalize("NFD", "bénin"), "malin"], Part(X, Y % 2))).classes[0] == "b\u00e9nin"
