"""Small fixes, in memory, for what stops research code on today's libraries. docs/repairs.md has the table.

An additive repair only turns an error into the old behaviour, so it may serve any program. The others wait for known
content. Each repair is handed a module that has been imported in full, and imports no other library.
"""

from __future__ import annotations

import functools
import warnings
from types import ModuleType
from typing import Any, Callable, NamedTuple

from fusedops._settings import NO_REPAIRS, switched_off
from fusedops.dropin import imports
from fusedops.dropin.repairs import behaviour, checkout, checkpoints, one_process, optional, png, removed, restoring


class Repair(NamedTuple):
    name: str
    modules: tuple[str, ...] = ()  # A section of removed.txt has only a name.
    apply: Callable[[Any], None] | None = None
    sign: str = ""  # A pattern in the Python of a program that runs into it, for `fusedops scan`.
    # `modules` are a checkout's own, by the last parts of their names. `apply` checks their content.
    in_checkout: bool = False
    when_known: Callable[[], None] | None = None  # For a repair of the whole process, and not of a module.


# fmt: off
REPAIRS = (
    Repair("conv2d-gradfix", ("conv2d_gradfix",), checkout.replace_convolutions, r"def no_weight_gradients\(", True),
    Repair("grid-sample-gradfix", ("grid_sample_gradfix",), checkout.replace_grid_sample,
           r"class _GridSample2dForward\b", True),
    Repair("non-leaking", ("non_leaking",), checkout.replace_grid_sample, r"class GridSampleForward\b", True),
    Repair("sde-sigmas", ("sde_lib",), checkout.index_sigmas_from_any_device, r"\.discrete_sigmas\[", True),
    Repair("ddp-buffers", ("torch.nn.parallel.distributed",), behaviour.share_buffers,
           r"broadcast_buffers\s*=\s*False"),
    Repair("sampler", ("torch.utils.data.sampler",), behaviour.accept_data_source,
           r"super\(\)\.__init__\((?:dataset|data_source)\)"),
    Repair("adam-betas", ("torch.optim.adam",), behaviour.accept_integer_betas, r"betas\s*=\s*[\[(]0\s*,"),
    Repair("optimizer-wrappers", ("torch.optim.optimizer",), behaviour.accept_optimizer_wrappers,
           r"class (?:EMA|Lookahead)\((?:\w+\.)*Optimizer\)"),
    Repair("plugin-modules", ("torch.utils.cpp_extension",), behaviour.register_plugins),
    Repair("jpeg-quality", ("cv2",), behaviour.accept_float_quality,
           r"IMWRITE_JPEG_QUALITY\), quality|add_jpg_compression\("),
    Repair("wandb-batches", ("wandb.sdk.data_types.image",), behaviour.accept_image_batches, r"wandb\.Image\("),
    Repair("local-rank", ("argparse",), behaviour.accept_local_rank, r"--local_rank"),
    Repair("checkpoint-namespace", ("torch",), checkpoints.allow_namespace, r"""["']args["']: args\b"""),
    Repair("checkpoint-numbers", ("torch",), checkpoints.allow_numpy_numbers, r"""["']best_fid["']: """),
    Repair("click-booleans", ("click.types",), behaviour.accept_integer_booleans, r"type=bool\b.*default=[01]\b"),
    Repair("one-process", when_known=one_process.start),
    Repair("timm-activations", ("timm.models.efficientnet",), behaviour.restore_act1, r"\.bn1, \w+\.act1\b"),
    Repair("old-tensorboard", ("tensorboard",), behaviour.accept_old_messages),
    Repair("keep-tf32", ("torch.backends.cudnn",), behaviour.keep_tf32),
    Repair("quick-png", ("PIL.PngImagePlugin",), png.save_quickly),
    Repair("optional-packages", sign=optional.SIGN, when_known=optional.defer_failed_imports),
    Repair("tensorflow-memory", when_known=behaviour.share_the_gpu),
    *map(Repair, dict.fromkeys(row.repair for row in removed.ROWS if row.now)),
)
# fmt: on

_started: set[bool] = set()  # The values of `known` that `start` has had.


def enabled() -> list[Repair]:
    off = switched_off(NO_REPAIRS)
    names = [*(repair.name for repair in REPAIRS), "apex"]
    for word in off:
        if word not in (*names, "all"):
            warnings.warn(f"{NO_REPAIRS.name} has {word!r}. Use all, or any of: {', '.join(names)}.", stacklevel=2)
    return [] if "all" in off else [repair for repair in REPAIRS if repair.name not in off]


def _apply(repair: Repair, module: ModuleType) -> None:
    if repair.apply and (repair.in_checkout or module.__name__ in repair.modules):
        imports.attempt(f"the repair {repair.name!r}", repair.apply, module)


def has_started() -> bool:
    return bool(_started)


def content_is_known() -> bool:
    return True in _started


def start(known: bool = False) -> None:
    """Begin repairing. `known` says that the process has shown an extension, network or pickle that we know."""
    is_first, is_newly_known = not _started, known and not content_is_known()
    _started.add(known)
    if is_first:
        repairs = enabled()
        restoring.start([row for row in removed.ROWS if row.now and Repair(row.repair) in repairs])
        for repair in repairs:
            for module in repair.modules:
                imports.after(module, functools.partial(_apply, repair))
    for repair in enabled() if is_newly_known else ():
        if repair.when_known:
            imports.attempt(f"the repair {repair.name!r}", repair.when_known)
