"""Reads one image file. Pillow reads ordinary pictures; it would cut deep pixels to 8 bits and drop pages and bands."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from poolbench.datasets.pixels import Array
from poolbench.errors import InputError

MAX_PIXELS = 100_000_000
MAX_CHANNELS = 512
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


class TooLarge(InputError):
    """An image is over a limit, and must not be decoded."""


class Header(NamedTuple):
    """What a file says of itself before its pixels are decoded."""

    width: int
    height: int
    deep: bool = False
    """Its pixels have more than 8 bits, or a sign."""
    bands: int = 0
    """The number of its pages and bands, if they are something other than one grey or colour picture."""
    animated: bool = False
    reader: Literal["pillow", "png", "tiff"] = "pillow"


class Raster(NamedTuple):
    """An image with the values that its file holds."""

    values: Array
    """H×W×C, upright."""
    opacity: Array | None = None
    """H×W×1, in 0…1."""
    inverted: bool = False
    """The least value is white."""


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def read_header(path: str) -> Header:
    header = _tiff_header(path) if path.lower().endswith((".tif", ".tiff")) else None
    try:
        header = header or _pillow_header(path)
    except Image.DecompressionBombError as error:
        raise TooLarge(f"over the limit of {MAX_PIXELS:,} pixels") from error
    if header.width * header.height * max(header.bands, 1) > MAX_PIXELS:
        raise TooLarge(f"over the limit of {MAX_PIXELS:,} pixels")
    if header.bands > MAX_CHANNELS:
        raise TooLarge(f"over the limit of {MAX_CHANNELS} pages or bands")
    return header


def read_picture(path: str, size: int, channels: int) -> Image.Image:
    """An 8-bit picture as a viewer shows it: upright, with transparency over white. It will be shown at `size`."""
    with Image.open(path) as opened:
        opened.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at a reduced scale
        image = ImageOps.exif_transpose(opened)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB" if channels == 3 else "L")


def read_raster(path: str, header: Header) -> Raster:
    """A deep image, or one of several pages or bands."""
    if header.reader == "tiff":
        raster = _tiff_raster(path)
    else:
        with Image.open(path) as opened:
            if header.reader == "png":
                import imagecodecs

                values = imagecodecs.imread(path, codec="png")
            else:
                values = np.asarray(opened)
            values = _upright(np.atleast_3d(values), opened.getexif().get(ExifTags.Base.Orientation, 1))
        raster = _with_opacity(values) if values.shape[2] in (2, 4) else Raster(values)
    if not np.isfinite(raster.values).all():
        raise InputError("some pixels are NaN or infinite")
    return raster


def _pillow_header(path: str) -> Header:
    with Image.open(path) as image:
        if image.format == "TIFF" and (header := _tiff_header(path)):
            return header
        deep, layout = image.mode.startswith(("I", "F")), image.tile[0][3] if image.tile else None
        if image.format == "PNG" and not deep and ";16" in str(layout):
            return Header(*image.size, deep=True, reader="png")
        if image.format == "PPM" and not deep and isinstance(layout, tuple) and int(layout[-1]) > 255:
            raise InputError("a colour PPM is read in 8 bits only, and PNG or TIFF would keep its depth")
        # The further frames of a camera's JPEG are previews.
        return Header(*image.size, deep, animated=image.format != "MPO" and getattr(image, "is_animated", False))


def _tiff_header(path: str) -> Header | None:
    """None for a file that is a TIFF only by its name."""
    import tifffile

    try:
        file = tifffile.TiffFile(path)
    except tifffile.TiffFileError:
        return None
    with file:
        stack = _stack(file)
        page = stack[0].keyframe
        width, height = page.imagewidth, page.imagelength
        planes = sum(math.prod(series.shape) for series in stack) // (width * height)
        deep = page.dtype not in (np.uint8, np.bool_) and page.photometric != tifffile.PHOTOMETRIC.PALETTE
        colours = page.samplesperpixel - _has_alpha(page)
        grey_or_colour = colours == (1 if page.photometric <= tifffile.PHOTOMETRIC.MINISBLACK else 3)
        for_pillow = page.photometric > tifffile.PHOTOMETRIC.RGB and not deep  # a palette, CMYK and the like
        if planes == page.samplesperpixel and (grey_or_colour or for_pillow):
            return Header(width, height, deep, reader="tiff" if deep else "pillow")
        return Header(width, height, deep, planes, reader="tiff")


def _stack(file: Any) -> list[Any]:
    """The series of pages that make up a TIFF's image. Smaller ones are thumbnails."""
    sizes = [(series.keyframe.imagewidth, series.keyframe.imagelength) for series in file.series]
    largest = max(sizes, key=math.prod)
    return [series for series, size in zip(file.series, sizes, strict=True) if size == largest]


def _has_alpha(page: Any) -> bool:
    """An extra sample of kind 0 is a band such as infrared. Kinds 1 and 2 are opacity."""
    return len(page.extrasamples) == 1 and page.extrasamples[0] != 0


def _tiff_raster(path: str) -> Raster:
    import tifffile

    with tifffile.TiffFile(path) as file:
        stack = _stack(file)
        page = stack[0].keyframe
        planes = [np.moveaxis(each.asarray(), [each.axes.index(axis) for axis in "YX"], [0, 1]) for each in stack]
        values = np.dstack([each.reshape(*each.shape[:2], -1) for each in planes])
        values = _upright(values, page.tags.valueof("Orientation", 1))
        if values.dtype == np.bool_:
            values = values * np.uint8(255)
        one_picture = values.shape[2] == page.samplesperpixel and values.shape[2] in (2, 4)
        raster = _with_opacity(values) if one_picture and _has_alpha(page) else Raster(values)
        return raster._replace(inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE)


def _with_opacity(values: Array) -> Raster:
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return Raster(values[..., :-1], np.clip(values[..., -1:] / np.float32(opaque), 0, 1))


def _upright(values: Array, orientation: int) -> Array:
    """Undo one of the eight orientations of EXIF and TIFF."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values
