from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from poolbench import InputError
from poolbench.datasets.cache import prepare
from poolbench.datasets.image_folder import ImageFolder
from poolbench.datasets.npz import Npz

LEVELS = np.random.default_rng(0).integers(300, 700, (2, 8, 8, 5))
LEVELS[1, 0, 0], LEVELS[1, 0, 1] = 0, 1023  # the first image is dull, and must stay so
PICTURE = (LEVELS[1, ..., :3] // 4).astype(np.uint8)
GREY = PICTURE[..., 0]


def pillow(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)


def pages(path, pixels):
    first, *rest = (Image.fromarray(np.ascontiguousarray(page)) for page in np.moveaxis(pixels, 2, 0))
    first.save(path, save_all=True, append_images=rest)


def bands(path, pixels):
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig", compression="lzw")


def planes(path, pixels):
    tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), photometric="minisblack", planarconfig="separate")


def folder(images, write=pillow, suffix="png", **params):
    for label, image in enumerate(images):
        Path(f"set/{label}").mkdir(parents=True, exist_ok=True)
        write(f"set/{label}/image.{suffix}", np.ascontiguousarray(image))
    return prepare(ImageFolder(path=Path("set").resolve(), **{"size": 8} | params), "source")


def archive(images, **params):
    np.savez("data.npz", x=images, y=np.arange(len(images)) % 2)
    return prepare(Npz(path="data.npz", **params), "source")


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return lambda path, pixels: pillow(path, pixels, exif=exif)


@pytest.mark.parametrize(
    ("stored", "write", "seen"),
    [
        (GREY, pillow, np.dstack([GREY] * 3)),
        (np.dstack([PICTURE, np.full_like(GREY, 255)]), pillow, PICTURE),
        (np.dstack([PICTURE, np.zeros_like(GREY)]), pillow, np.full_like(PICTURE, 255)),
        (np.rot90(PICTURE), oriented(6), PICTURE),
    ],
    ids=["grey", "opaque", "transparent", "rotated"],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_an_8_bit_image_decodes_to_what_a_viewer_shows(stored, write, seen, suffix):
    data = folder([stored, stored], write, suffix)
    assert data.images().dtype == np.uint8
    np.testing.assert_array_equal(data.images()[0], seen)


@pytest.mark.parametrize(
    ("channels", "convert", "write", "suffix"),
    [
        (1, lambda x: x[..., 0].astype(np.uint16), pillow, "png"),
        (1, lambda x: x[..., 0].astype(np.uint16) + 32768, pillow, "pgm"),
        (1, lambda x: x[..., 0].astype(np.int16) * 4 - 1000, tifffile.imwrite, "tif"),
        (1, lambda x: x[..., 0].astype(">u2"), tifffile.imwrite, "tif"),
        (1, lambda x: x[..., 0] * 1e-6 - 3, tifffile.imwrite, "tif"),
        (1, lambda x: x[..., 0].astype(np.float32), pillow, "tif"),
        (1, lambda x: x[..., 0].astype(np.uint16), lambda p, x: tifffile.imwrite(p, 1023 - x, photometric=0), "tif"),
        (3, lambda x: x.astype(np.uint16), imagecodecs.imwrite, "png"),
        (3, lambda x: np.insert(x, 3, 65535, axis=3).astype(np.uint16), imagecodecs.imwrite, "png"),
        (3, lambda x: x.astype(np.uint16), tifffile.imwrite, "tif"),
        (2, lambda x: x.astype(np.uint16), pages, "tif"),
        (4, lambda x: x.astype(np.uint16), bands, "tif"),
        (5, lambda x: x.astype(np.float32), planes, "tif"),
    ],
)
def test_deep_files_keep_every_level_on_one_scale(channels, convert, write, suffix):
    data = folder(convert(LEVELS[..., :channels]), write, suffix, channels=1 if channels == 1 else 3)
    np.testing.assert_allclose(data.images(), LEVELS[..., :channels] / 1023, atol=1e-6)


@pytest.mark.parametrize(
    "convert", [np.uint16, lambda x: np.int16(x - 500), lambda x: x / 1023, lambda x: x * 1e-9 + 1]
)
def test_deep_arrays_keep_every_level_on_one_scale(convert):
    data = archive(convert(LEVELS))
    np.testing.assert_allclose(data.images(), LEVELS / 1023, atol=1e-6)
    assert data.pixel_range == (convert(LEVELS).min(), convert(LEVELS).max())


@pytest.mark.parametrize("write", [pages, bands, planes])
def test_8_bit_pages_and_bands_are_channels_and_stay_in_8_bits(write):
    stack = (LEVELS // 4).astype(np.uint8)
    np.testing.assert_array_equal(folder(stack, write, "tif").images(), stack)


def test_a_thumbnail_is_no_channel():
    def write(path, pixels):
        pillow(path, pixels, save_all=True, append_images=[Image.fromarray(pixels[:2, :2])])

    np.testing.assert_array_equal(folder([PICTURE, PICTURE], write, "tif").images()[0], PICTURE)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_upright(orientation):
    data = folder(LEVELS[..., 0].astype(np.uint16), oriented(orientation), channels=1)
    with Image.open("set/0/image.png") as image:
        np.testing.assert_allclose(data.images()[0, ..., 0] * 1023, ImageOps.exif_transpose(image), atol=1e-3)


@pytest.mark.parametrize("load", [archive, lambda images, **params: folder(images, channels=1, **params)])
@pytest.mark.parametrize("images", [LEVELS[..., 0].astype(np.uint16), (LEVELS[..., 0] // 4).astype(np.uint8)])
def test_a_stated_range_is_used_and_recorded(load, images):
    data = load(images, range=[100, 400])
    assert data.pixel_range == (100, 400)
    np.testing.assert_allclose(data.images()[..., 0], np.interp(images, [100, 400], [0, 1]), atol=1e-6)


@pytest.mark.parametrize("outlier", [65535, -999_999])
def test_an_outlier_does_not_squeeze_the_rest(outlier):
    images = np.random.default_rng(0).integers(0, 1024, (2, 32, 32)).astype(np.int32)
    usual = images.min(), images.max()
    images[:, 5, 5] = outlier
    data = folder(images, tifffile.imwrite, "tif")
    assert data.pixel_range == usual
    assert "are clipped" in data.notes[0]


def test_8_bit_and_16_bit_files_of_one_picture_agree():
    data = folder([GREY, GREY.astype(np.uint16) * 257])
    np.testing.assert_allclose(*data.images(), atol=1e-6)


@pytest.mark.parametrize(
    ("images", "params", "message"),
    [
        ([LEVELS[0], LEVELS[1, ..., :4]], {}, "most files have 5 and 1/image.tif another number"),
        (LEVELS, {"channels": 1}, "set channels: 5"),
        ([LEVELS[0] * np.nan, LEVELS[1]], {}, r"0/image.tif \(some pixels are NaN"),
        (LEVELS * 0, {}, "every pixel of every image is 0"),
    ],
)
def test_unusable_stacks_name_the_cause(images, params, message):
    with pytest.raises(InputError, match=message):
        folder([image.astype(np.float32) for image in images], planes, "tif", **params)


@pytest.mark.parametrize("load", [archive, lambda images, **params: folder(images, channels=1, **params)])
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 1000)])
@pytest.mark.parametrize(("resize", "square"), [("crop", (8, 8)), ("pad", (4, 4)), ("stretch", (8, 4))])
def test_cropping_and_padding_keep_a_square_square(load, dtype, white, resize, square):
    wide = np.zeros((2, 32, 64), dtype)
    wide[:, 8:24, 24:40] = white
    data = load(wide, size=16, resize=resize)
    bright = data.images()[0, ..., 0] > data.white / 2
    assert (bright.any(1).sum(), bright.any(0).sum()) == square
    np.testing.assert_array_equal(bright, bright[::-1, ::-1])
