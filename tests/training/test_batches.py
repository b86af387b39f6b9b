import sys

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.utils.class_weight import compute_class_weight

from poolbench.architectures.lenet import LeNet5
from poolbench.datasets.cache import Decoded, decode
from poolbench.datasets.public import Digits
from poolbench.plugin import Data, Part
from poolbench.recipe.sections import Augment, Setting
from poolbench.training.augment import augment, fit
from poolbench.training.batches import Batches

X = torch.rand(1, 1, 10, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def changed(draws, **wanted):
    return augment(X, torch.tensor([draws]), Augment(**wanted))[0, 0].numpy()


def test_flips_and_crops_move_whole_pixels():
    image = X[0, 0].numpy()
    np.testing.assert_array_equal(changed([0.2, 0, 0, 0, 0, 0], flip=True), image[:, ::-1])
    np.testing.assert_array_equal(changed([0.7, 0, 0, 0, 0, 0], flip=True), image)
    np.testing.assert_array_equal(changed([0, 0.999, 0, 0, 0, 0], crop=4), np.pad(image, 4)[:10, 8:])


def test_rotation_and_shift_agree_with_scipy_with_nearest_fill():
    image = X[0, 0].numpy()
    rotated = ndimage.rotate(image, 10, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(changed([0, 0, 0, 1.0, 0.5, 0.5], rotate=10), rotated, atol=1e-9)
    shifted = ndimage.shift(image, (0.5, -2), order=1, mode="nearest")
    np.testing.assert_allclose(changed([0, 0, 0, 0.5, 1, 0.25], shift=0.1), shifted, atol=1e-9)


def test_mnist_is_padded_and_other_sizes_are_resized():
    assert (fit(torch.ones(1, 1, 28, 28), 32).sum(), fit(torch.ones(1, 1, 8, 8), 32).sum()) == (28 * 28, 32 * 32)


def feed(count, **setting):
    images = np.random.default_rng(0).integers(0, [256, 100, 30], (count + 2, 32, 32, 3), dtype=np.uint8)
    data = decode(Data(["a", "b"], Part(images[2:], np.arange(count) % 4 == 0), Part(images[:2], [0, 1])))
    return Batches(
        Setting(dataset=Digits(), architecture=LeNet5(), validation=0, **setting), data, 0, None, torch.device("cpu")
    )


@pytest.mark.parametrize("count", [5, 33, 337, 700])
def test_an_epoch_serves_each_image_once_in_a_new_order_and_never_one_alone(count):
    source = feed(count)
    first, second = ([images.sum((1, 2, 3)) for images, _ in source.training(epoch)] for epoch in (0, 1))
    assert (len(first), min(map(len, first)) > 1, {len(each) for each in first[:-1]} <= {16}) == (
        source.steps,
        True,
        True,
    )
    torch.testing.assert_close(
        torch.cat(first).sort().values, source.pixels(torch.arange(count)).sum((1, 2, 3)).sort().values
    )
    assert not torch.equal(first[0], second[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_data_far_larger_than_memory_is_read_from_disk():
    count, side = 200_000, 1024
    data = Decoded(digest="huge", shape=(side, side, 3), classes=("a", "b"), counts=(count - 2, 0, 2), notes=())
    data.folder.mkdir(parents=True)
    with (data.folder / "images").open("wb") as file:
        file.seek((count - 1) * side * side * 3)
        file.write(b"\xff" * (side * side * 3))
    np.save(data.folder / "labels.npy", [np.arange(count) % 2, np.arange(count)])
    source = Batches(Setting(dataset=Digits(), architecture=LeNet5(), validation=0), data, 0, None, torch.device("cpu"))
    assert next(source.training(0))[0].shape == (16, 3, 32, 32)
    assert next(source.evaluation(source.parts.test)).mean((1, 2, 3)).tolist() == pytest.approx([0, 1])
    (data.folder / "images").unlink()


def test_normalisation():
    def served(normalize):
        return torch.cat([images for images, _ in feed(50, normalize=normalize).training(0)])

    assert (served("unit").aminmax(), served("symmetric").aminmax()) == ((0, 1), (-1, 1))
    torch.testing.assert_close(
        torch.std_mean(served("channel"), (0, 2, 3)), (torch.ones(3), torch.zeros(3)), atol=1e-4, rtol=0
    )


def test_balanced_class_weights_are_scikit_learns():
    targets = torch.cat([targets for _, targets in feed(50, training={"class_weights": "balanced"}).training(0)])
    assert targets.amax(0).tolist() == pytest.approx(
        compute_class_weight("balanced", classes=np.arange(2), y=targets.argmax(1).numpy())
    )
