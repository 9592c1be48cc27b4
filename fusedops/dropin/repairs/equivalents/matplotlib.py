"""Removed from matplotlib."""

from __future__ import annotations

from typing import Any, Callable

import matplotlib
import numpy
from matplotlib.colors import TwoSlopeNorm

legend_handles = property(lambda legend: legend.legend_handles)


class DivergingNorm(TwoSlopeNorm):  # type: ignore[misc]
    """It held values beyond its limits at 0 and 1."""

    def __call__(self, value: Any, clip: bool | None = None) -> Any:
        return numpy.clip(super().__call__(value, clip), 0, 1)


def get_cmap(name: Any = None, lut: int | None = None) -> Any:
    colours = matplotlib.colormaps.get_cmap(name)
    return colours if lut is None or colours is name else colours.resampled(lut)


def register_cmap(name: str | None = None, cmap: Any = None, *, override_builtin: bool = False) -> None:
    matplotlib.colormaps.register(cmap, name=name, force=True)


def set_window_title(canvas: Any, title: str) -> None:
    if canvas.manager is not None:
        canvas.manager.set_window_title(title)


def tostring_rgb(canvas: Any) -> bytes:
    return numpy.asarray(canvas.buffer_rgba())[..., :3].tobytes()


def gca(original: Callable[..., Any], projection: str | None, figure: Any = None) -> Any:
    """The current axes if they have this projection, and otherwise new ones."""
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.gcf()
    if figure.axes and figure.gca().name == (projection or "rectilinear"):
        return figure.gca()
    return figure.add_subplot(projection=projection)
