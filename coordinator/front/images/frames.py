"""Decoding an image and cutting it into a tower's frames. Pillow releases the GIL for both."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from shardline.coordinator.front.images.sources import BadImage
from shardline.coordinator.front.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from shardline.models.towers import Tiling, Tower

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders are less tried, and one runs a program.
_TOO_LARGE = f"has over {MAX_IMAGE_PIXELS} pixels. Scale it down."
_STRIPS = min(8, os.cpu_count() or 1)
_LEAST_STRIP = 64  # Pixels across.
_STRIP_THREADS = ThreadPoolExecutor(2 * _STRIPS, "shardline-resize")

Image.init()  # Imports the decoders, for which the first image would otherwise wait.


def decode(content: bytes) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadImage(_TOO_LARGE)
        if max(image.size) > MAX_IMAGE_SIDE:
            raise BadImage(f"has a side of {max(image.size)} pixels; the limit is {MAX_IMAGE_SIDE}. Scale it down.")
        image.load()
        with suppress(Exception):  # Once it has turned the pixels, it rewrites the other tags, which may be malformed.
            ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        raise BadImage("is damaged or cut short. Send the whole file.") from error


def cut_frames(image: Image.Image, tower: Tower) -> tuple[Tiling, list[bytes]]:
    try:
        tiling = tower.tiling(image.height, image.width)
    except ValueError as error:
        raise BadImage(f"{error}.") from None
    for height, width in tiling.resizes:
        image = _resize(image, width, height, tower.resample)
    height, width = tiling.frame
    frames = [image]
    if image.size != (width, height):
        corners = ((left, top) for top in range(0, image.height, height) for left in range(0, image.width, width))
        frames = [image.crop((left, top, left + width, top + height)) for left, top in corners]
    if tiling.thumbnail:
        frames.append(_resize(image, width, height, tower.resample))
    return tiling, [frame.tobytes() for frame in frames]


def _resize(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """Pillow resizes the rows and then the columns, on one core. Strips of each pass give the same pixels sooner."""
    if min(*image.size, width, height) < _STRIPS * _LEAST_STRIP:
        return image.resize((width, height), resample)
    if image.width != width:
        image = _resize_axis(image, (width, image.height), resample)
    return image if image.height == height else _resize_axis(image, (width, height), resample)


def _resize_axis(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    resized, keeps_width = Image.new("RGB", size, None), image.width == size[0]

    def resize_strip(start: int, stop: int) -> None:
        box = (start, 0, stop, image.height) if keeps_width else (0, start, image.width, stop)
        strip_size = (stop - start, size[1]) if keeps_width else (size[0], stop - start)
        resized.paste(image.crop(box).resize(strip_size, resample), box[:2])

    edges = [size[not keeps_width] * strip // _STRIPS for strip in range(_STRIPS + 1)]
    list(_STRIP_THREADS.map(resize_strip, edges, edges[1:]))
    return resized
