import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F

from poolbench import InputError, create_operator
from poolbench.conformance import assert_conforms


def low_band(x, basis):
    return torch.from_numpy(pywt.dwt2(x.numpy(), basis, mode="periodization")[0])


def sample(*sides):
    return torch.from_numpy(np.random.default_rng(0).normal(size=(2, 3, *sides)))


def test_the_package_conforms():
    assert_conforms("poolbench-wavelets")


@pytest.mark.parametrize("basis", ["haar", "db2", "db4", "coif1", "bior2.2"])
@pytest.mark.parametrize("sides", [(8, 8), (7, 10), (3, 2)])
def test_wavelet_is_the_low_band_of_pywavelets(basis, sides):
    x = sample(*sides)
    torch.testing.assert_close(create_operator("wavelet", basis=basis)(x), low_band(x, basis))


def test_wavelet_is_a_second_level_transform_inverted_without_the_finest_details():
    x = sample(16, 16)
    coarse, details, _ = pywt.wavedec2(x.numpy(), "db2", mode="periodization", level=2)
    expected = pywt.idwt2((coarse, details), "db2", mode="periodization")
    torch.testing.assert_close(create_operator("wavelet", basis="db2")(x), torch.from_numpy(expected))


def test_haar_is_twice_the_average():
    x = sample(8, 8)
    torch.testing.assert_close(create_operator("wavelet")(x), 2 * F.avg_pool2d(x, 2))


def test_multi_wavelet_concatenates_its_bands():
    x = sample(8, 6)
    expected = torch.cat([low_band(x, "db2"), low_band(x, "coif1")], 1)
    torch.testing.assert_close(create_operator("multi-wavelet", bases=["db2", "coif1"])(x), expected)


@pytest.mark.parametrize(("options", "message"), [({"size": 3}, "stride of 2"), ({"basis": "har"}, "such as haar")])
def test_what_a_wavelet_cannot_do_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        create_operator("wavelet", **options)
