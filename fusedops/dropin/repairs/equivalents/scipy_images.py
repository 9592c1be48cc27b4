"""The image functions of scipy.misc, on Pillow as they were. Data that is not uint8 is stretched to 0 to 255."""

from __future__ import annotations

from typing import Any

import numpy
from PIL import Image

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}  # Pillow's numbers.


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> Any:
    if data.dtype == numpy.uint8:
        return data
    cmin, cmax = float(data.min() if cmin is None else cmin), float(data.max() if cmax is None else cmax)
    stretched = (data - cmin) * ((high - low) / (cmax - cmin or 1)) + low
    return (stretched.clip(low, high) + 0.5).astype(numpy.uint8)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    data = numpy.asarray(arr)
    if mode == "F":
        return Image.fromarray(data.astype(numpy.float32))
    if mode == "I":
        cmin, cmax = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
        return Image.fromarray(((data * 1.0 - cmin) * (high - low) / (cmax - cmin) + low).astype(numpy.int32))
    if mode not in (None, "L", "P", "RGB", "RGBA", "YCbCr", "CMYK"):
        raise ValueError(f"fusedops does not restore toimage for the mode {mode!r}. Use Pillow.")
    if data.ndim == 3:  # The colours are on the first axis of size 3, or else of size 4.
        axis = data.shape.index(3 if 3 in data.shape else 4) if channel_axis is None else channel_axis
        data = numpy.moveaxis(data, axis, -1)
    image = Image.fromarray(numpy.ascontiguousarray(bytescale(data, cmin, cmax, high, low)))
    if data.ndim == 2 and (pal is not None or mode == "P"):
        image.putpalette(numpy.asarray(numpy.arange(256).repeat(3) if pal is None else pal, numpy.uint8).tobytes())
    return Image.frombytes(mode, image.size, image.tobytes()) if mode in ("YCbCr", "CMYK") else image


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    with Image.open(name) as opened:
        # Pillow used to open a 16-bit PNG in the mode I.
        wide = {"I;16": "I"} if opened.format == "PNG" else {}
        expanded = {"P": "RGBA" if "transparency" in opened.info else "RGB", **wide}
        image = opened.convert(mode or expanded.get(opened.mode, opened.mode))
        return numpy.array(image.convert("F" if flatten else "L") if flatten or image.mode == "1" else image)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """An integer is a percentage, a float a fraction, and a pair the height and the width."""
    image = toimage(arr, mode=mode)
    if numpy.ndim(size) == 0:
        fraction = size / 100 if isinstance(size, (int, numpy.integer)) else size
        size = int(image.height * fraction), int(image.width * fraction)
    # Pillow used to resize the rows first, with alpha multiplied in. Today it may not, and then rounds otherwise.
    is_blended = image.mode == "RGBA" and interp != "nearest" and image.size != (size[1], size[0])
    resized = (image.convert("RGBa") if is_blended else image).resize((size[1], image.height), _FILTERS[interp])
    return numpy.array(resized.resize((size[1], size[0]), _FILTERS[interp]).convert(image.mode))
