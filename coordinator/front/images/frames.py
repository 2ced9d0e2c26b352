"""Decoding an image and cutting it into a tower's frames. Pillow releases the GIL for both."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from shardline.coordinator.front.images.sources import BadImage
from shardline.coordinator.front.limits import MAX_IMAGE_PIXELS
from shardline.models.towers import Tiling, Tower

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders are less tried, and one runs a program.
_TOO_LARGE = f"has over {MAX_IMAGE_PIXELS} pixels. Scale it down."


def decode(content: bytes) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadImage(_TOO_LARGE)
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
        if image.size != (width, height):
            image = image.resize((width, height), tower.resample)
    height, width = tiling.frame
    frames = [image]
    if image.size != (width, height):
        corners = ((left, top) for top in range(0, image.height, height) for left in range(0, image.width, width))
        frames = [image.crop((left, top, left + width, top + height)) for left, top in corners]
    if tiling.thumbnail:
        frames.append(image.resize((width, height), tower.resample))
    return tiling, [frame.tobytes() for frame in frames]
