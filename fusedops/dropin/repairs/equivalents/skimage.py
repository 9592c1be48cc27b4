"""Removed from scikit-image. An old argument shows that the caller also expects the defaults and dtypes of then."""

from __future__ import annotations

from typing import Any, Callable

import numpy
from scipy import ndimage
from skimage import color, draw, measure, metrics, morphology, segmentation, transform, util

_NDIMAGE_MODES = {"edge": "nearest", "symmetric": "reflect", "reflect": "mirror"}


def multichannel(original: Callable[..., Any], has_channels: bool | None, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{"channel_axis": -1 if has_channels else None, **kwargs})


def structural_similarity(original: Callable[..., Any], has_channels: bool, im1: Any, im2: Any, **options: Any) -> Any:
    if options.get("data_range") is None:  # It used to be that of the dtype, which is 2 for floats.
        low, high = util.dtype_limits(im1, clip_negative=False)
        options["data_range"] = high - low
    return multichannel(original, has_channels, im1.astype(float), im2.astype(float), **options)


def compare_ssim(X: Any, Y: Any, *args: Any, **options: Any) -> Any:
    options.update(zip(("win_size", "gradient", "data_range", "multichannel", "gaussian_weights", "full"), args))
    return structural_similarity(metrics.structural_similarity, options.pop("multichannel", False), X, Y, **options)


def compare_psnr(im_true: Any, im_test: Any, data_range: Any = None) -> Any:
    return metrics.peak_signal_noise_ratio(im_true, im_test, data_range=data_range)


def compare_nrmse(im_true: Any, im_test: Any, norm_type: str = "euclidean") -> Any:
    return metrics.normalized_root_mse(im_true, im_test, normalization=norm_type)


def circle(r: float, c: float, radius: float, shape: Any = None) -> Any:
    return draw.disk((r, c), radius, shape=shape)


def grey2rgb(image: Any) -> Any:
    has_colours = numpy.squeeze(image).ndim == 3 and image.shape[2] in (3, 4)
    return image if has_colours else color.gray2rgb(image)


def rgb2grey(rgb: Any) -> Any:
    return numpy.ascontiguousarray(rgb) if rgb.ndim == 2 else color.rgb2gray(rgb[..., :3])


def match_histograms(original: Callable[..., Any], has_channels: bool, image: Any, reference: Any) -> Any:
    return multichannel(original, has_channels, image if has_channels else image.astype(float), reference)


def gaussian(original: Callable[..., Any], has_channels: bool | None, image: Any, *args: Any, **options: Any) -> Any:
    options.update(zip(("sigma", "output", "mode", "cval"), args))
    output = options.pop("output", None)
    if has_channels is None:
        has_channels = image.ndim == 3 and image.shape[-1] == 3
    return multichannel(original, has_channels, image, **options, **({} if output is None else {"out": output}))


def marching_cubes_lewiner(volume: Any, *args: Any, **options: Any) -> Any:
    names = ("level", "spacing", "gradient_direction", "step_size", "allow_degenerate", "use_classic", "mask")
    options.update(zip(names, args))
    method = "lorensen" if options.pop("use_classic", False) else "lewiner"
    return measure.marching_cubes(volume, method=method, **options)


def watershed(*args: Any, **options: Any) -> Any:
    options.update(zip(("image", "markers", "connectivity", "offset", "mask", "compactness", "watershed_line"), args))
    if options.get("watershed_line"):
        raise ValueError(
            "fusedops does not restore watershed with watershed_line, since today's puts the lines elsewhere. "
            "Use skimage.segmentation.watershed."
        )
    return segmentation.watershed(**options).astype(numpy.int32)


def _twice(first: Callable[..., Any], second: Callable[..., Any], selem: Any, image: Any, out: Any) -> Any:
    """The second step did not mirror the footprint. Along an axis of even size, it took it one pixel further."""
    is_even = [size % 2 == 0 for size in selem.shape]
    margins = [(size - 1) * even for size, even in zip(selem.shape, is_even)]
    padded = numpy.pad(image, [(margin, margin) for margin in margins], "edge")
    shifted = numpy.pad(selem, [(0, int(even)) for even in is_even]) if selem.ndim == 2 else selem
    result = second(first(padded, selem), shifted)[tuple(slice(m, m + size) for m, size in zip(margins, image.shape))]
    if out is not None:
        out[...] = result
    return result if out is None else out


def opening(original: Callable[..., Any], selem: Any, image: Any, out: Any = None) -> Any:
    if selem is None:
        return original(image, out=out)
    return _twice(morphology.erosion, morphology.dilation, selem, image, out)


def closing(original: Callable[..., Any], selem: Any, image: Any, out: Any = None) -> Any:
    if selem is None:
        return original(image, out=out)
    return _twice(morphology.dilation, morphology.erosion, selem, image, out)


def rescale(original: Callable[..., Any], has_channels: bool, image: Any, scale: Any, *args: Any, **named: Any) -> Any:
    """It blurred in the image's own dtype, and then warped in floating point, whatever the order."""
    options: dict[str, Any] = {"order": None, "mode": "reflect", "cval": 0, "clip": True, "preserve_range": False}
    options.update(zip(list(options), args), **named)
    sizes = numpy.array(image.shape[: -1 if has_channels else None])
    shape = numpy.round(numpy.atleast_1d(scale) * sizes).astype(int)
    steps, sigma = sizes / shape, options.pop("anti_aliasing_sigma", None)
    blurs = options.pop("anti_aliasing", None)
    if image.dtype != bool if blurs is None else blurs:
        sigma = [*numpy.maximum(0, (steps - 1) / 2), *[0] * has_channels] if sigma is None else sigma
        mode = _NDIMAGE_MODES.get(options["mode"], options["mode"])
        image = ndimage.gaussian_filter(image, sigma, mode=mode, cval=options["cval"])
    if options["order"] is None:
        options["order"] = int(image.dtype != bool)
    if image.dtype.char not in "fd":
        image = image.astype(float) if options["preserve_range"] else util.img_as_float(image)
    if len(shape) != 2:
        return multichannel(original, has_channels, image, scale, anti_aliasing=False, **options)
    to_input = transform.AffineTransform(scale=steps[::-1], translation=(steps[::-1] - 1) / 2)
    return transform.warp(image, to_input, output_shape=shape, **options)
