"""Removed from Pillow."""

from __future__ import annotations

from typing import Any


def is_image(value: Any) -> bool:
    from PIL import Image

    return isinstance(value, Image.Image) or hasattr(value, "im")


def font_size(font: Any, text: Any, *given: Any, **options: Any) -> tuple[int, int]:
    """The height runs from the top of the line, not from the top of the glyphs."""
    options.update(zip(("direction", "features", "language", "stroke_width"), given))
    left, _, right, bottom = font.getbbox(text, **options)
    return right - left, bottom + options.get("stroke_width", 0)


def font_offset(font: Any, text: Any) -> tuple[int, int]:
    left, top, _, _ = font.getbbox(text)
    return left, top


def text_size(draw: Any, text: Any, font: Any = None, spacing: int = 4, **options: Any) -> tuple[int, int]:
    if ("\n" if isinstance(text, str) else b"\n") in text:
        return multiline_text_size(draw, text, font, spacing, **options)
    return font_size(font or draw.getfont(), text, **options)


def multiline_text_size(draw: Any, text: Any, font: Any = None, spacing: int = 4, **options: Any) -> tuple[int, int]:
    font, lines = font or draw.getfont(), text.split("\n" if isinstance(text, str) else b"\n")
    pitch = font_size(font, "A", **options)[1] + spacing
    return max(font_size(font, line, **options)[0] for line in lines), len(lines) * pitch - spacing


def evaluate(expression: str, _dict: dict[str, Any] | None = None, **values: Any) -> Any:
    from PIL import ImageMath

    return ImageMath.unsafe_eval(expression, **{**(_dict or {}), **values})
