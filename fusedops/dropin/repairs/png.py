"""Saves a known program's pictures with zlib's run-length strategy, which Pillow offers and does not default to.

A generated photograph has few repeats for the default strategy to find, and searching for them takes longer than all
the rest of making the picture.
"""

from __future__ import annotations

import io
import zlib
from typing import IO, Any, Callable

from fusedops._wrapping import around
from fusedops.dropin import repairs

_LEAST_SIDE = 256
_BANDS, _ROWS = 4, 12  # Of the sample. zlib looks back over about ten rows of 1024 pixels.
_MOST_GROWTH = 1.2  # Under a quarter, since the sample gives only an estimate.


def _encoded(image: Any, strategy: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_type=strategy)
    return file.getvalue()


def _sample(image: Any) -> Any:
    sample = image.crop((0, 0, image.width, _BANDS * _ROWS))
    for band in range(_BANDS):
        top = (2 * band + 1) * image.height // (2 * _BANDS)
        sample.paste(image.crop((0, top, image.width, top + _ROWS)), (0, band * _ROWS))
    return sample


def _quickly_encoded(image: Any) -> bytes | None:
    """None if the file would be much larger, as that of a chart or a pattern would."""
    sample = _sample(image)
    usual = len(_encoded(sample, -1))
    if len(_encoded(sample, zlib.Z_RLE)) > _MOST_GROWTH * usual:
        return None
    whole = _encoded(image.copy(), zlib.Z_RLE)  # The image itself holds the options of the save that is under way.
    return whole if len(whole) <= _MOST_GROWTH * usual * image.height / sample.height else None


def _save(original: Callable[..., Any], image: Any, file: IO[bytes], *given: Any, **named: Any) -> Any:
    is_plain = not (image.encoderinfo or named or given[1:]) and image.mode in ("L", "RGB", "RGBA")
    encoded = is_plain and min(image.size) >= _LEAST_SIDE and repairs.content_is_known() and _quickly_encoded(image)
    return file.write(encoded) if encoded else original(image, file, *given, **named)


def save_quickly(plugin: Any) -> None:
    around(plugin, "_save", _save)
    plugin.Image.register_save("PNG", plugin._save)
