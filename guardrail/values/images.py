"""Images travel as ``data:`` URLs. This module makes and reads them, and never fetches one."""

from __future__ import annotations

import base64
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from guardrail.base.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image"

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ORIENTATION = 0x0112


def to_url(image: ImageInput, max_bytes: int) -> str:
    """Make a URL that any model reads as a viewer shows the image. Plain files keep their bytes."""
    from PIL.Image import Image

    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return image
    if isinstance(image, Image):
        return _png_url(_as_shown(image))
    if isinstance(image, bytes):
        name, data = "the image", image
    elif isinstance(image, str | os.PathLike):
        name = os.fspath(image)
        try:
            with Path(image).open("rb") as file:
                data = file.read(max_bytes + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"{name}: {getattr(error, 'strerror', error)}") from None
    else:
        raise InputError(f"an image is a path, bytes or a Pillow image, not {type(image).__name__}")
    _check_size(name, len(data), max_bytes)
    opened = _open(name, data)
    is_plain = opened.mode == "RGB" and not opened.has_transparency_data
    if is_plain and opened.format in ("JPEG", "PNG") and opened.getexif().get(_ORIENTATION, 1) == 1:
        return _url(f"image/{opened.format.lower()}", data)
    return _png_url(_as_shown(opened))


def check(url: str, name: str, max_bytes: int) -> None:
    """Refuse inline image data that is too large or broken. Other URLs are the upstream's job."""
    if url.startswith("data:"):
        data = split(url)[1]
        _check_size(name, len(data), max_bytes)
        _open(name, data)


def decode(url: str) -> Image:
    """Read a ``data:`` URL as a viewer shows it: upright, in RGB, on white."""
    return _as_shown(_open("the image", split(url)[1]))


def split(url: str) -> tuple[str, bytes]:
    """Return the media type and the bytes of a ``data:`` URL."""
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError("this image must be sent as a base64 data: URL; no address is fetched")
    try:
        data = base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise InputError("the image's data: URL does not hold valid base64") from None
    return header.removeprefix("data:").removesuffix(";base64"), data


def _check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(
            f"{name} is larger than {max_bytes:,} bytes. Shrink it, or raise limits.image_bytes."
        )


def _open(name: str, data: bytes) -> Image:
    from PIL import Image as pillow

    pillow.init()
    formats = [known for known in _FORMATS if known in pillow.OPEN]
    try:
        image = pillow.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > (pillow.MAX_IMAGE_PIXELS or float("inf")):
            raise pillow.DecompressionBombError
        image.load()
    except pillow.DecompressionBombError:
        raise InputError(f"{name} has too many pixels. Shrink it.") from None
    except (OSError, SyntaxError, ValueError):
        raise InputError(f"{name} is broken, or is not one of: {', '.join(formats)}") from None
    return image


def _as_shown(image: Image) -> Image:
    from PIL import Image as pillow
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # a plain conversion would clip 16-bit grey to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _png_url(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", icc_profile=None)
    return _url("image/png", buffer.getvalue())


def _url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
