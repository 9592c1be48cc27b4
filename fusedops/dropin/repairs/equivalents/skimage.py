"""Removed from scikit-image."""

from __future__ import annotations

from typing import Any, Callable

from skimage import draw, metrics, util


def multichannel(original: Callable[..., Any], has_channels: bool | None, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{"channel_axis": -1 if has_channels else None, **kwargs})


def structural_similarity(original: Callable[..., Any], has_channels: bool, im1: Any, im2: Any, **options: Any) -> Any:
    if options.get("data_range") is None:  # It used to be that of the dtype, which is 2 for floats.
        low, high = util.dtype_limits(im1, clip_negative=False)
        options["data_range"] = high - low
    return multichannel(original, has_channels, im1, im2, **options)


def compare_ssim(X: Any, Y: Any, *args: Any, **options: Any) -> Any:
    options.update(zip(("win_size", "gradient", "data_range", "multichannel", "gaussian_weights", "full"), args))
    return structural_similarity(metrics.structural_similarity, options.pop("multichannel", False), X, Y, **options)


def compare_psnr(im_true: Any, im_test: Any, data_range: Any = None) -> Any:
    return metrics.peak_signal_noise_ratio(im_true, im_test, data_range=data_range)


def compare_nrmse(im_true: Any, im_test: Any, norm_type: str = "euclidean") -> Any:
    return metrics.normalized_root_mse(im_true, im_test, normalization=norm_type)


def circle(r: float, c: float, radius: float, shape: Any = None) -> Any:
    return draw.disk((r, c), radius, shape=shape)
