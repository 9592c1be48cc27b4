"""What is timed: the shapes that StyleGAN networks and transformers spend their time on."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor

from fusedops.bench.lists import ListCase, list_cases
from fusedops.ops.filters import setup_filter

_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}

# Each op's input, then its vectors along axis 1.
_TRAINED = {
    "bias_act": ("x", "b"),
    "upfirdn2d": ("x",),
    "filtered_lrelu": ("x", "b"),
    "group_norm": ("x", "weight", "bias"),
    "layer_norm": ("input", "weight", "bias"),
    "rms_norm": ("input", "weight"),
}


class Case(NamedTuple):
    op: str
    label: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    options: dict[str, Any]  # Keyword arguments. Tensors are moved to the device.
    channels_last: bool = False
    # "forward"; "backward" for forward plus backward; "gradient" for backward alone; "recorded" for a forward that
    # autograd records.
    mode: str = "forward"
    host_bound: bool = False  # So small that the time is Python's, and a share of bandwidth means nothing.
    group: str = ""  # Layers of one network, whose times are also summed. Timed only when asked for by name.

    @property
    def name(self) -> str:
        words = [self.op, self.label, _DTYPE_NAMES[self.dtype], "x".join(map(str, self.shape))]
        words += ["channels-last"] * self.channels_last
        words += {"forward": [], "backward": ["+backward"], "gradient": ["backward"], "recorded": ["with grad"]}[
            self.mode
        ]
        return " ".join(word for word in words if word)

    def shrunk(self) -> Case:
        """Small enough for a CPU."""
        if len(self.shape) == 2:
            return self._replace(shape=(64, self.shape[1]))
        return self._replace(shape=(1, min(self.shape[1], self.options.get("num_groups", 4)), *self.shape[2:]))

    def arguments(self, device: torch.device) -> dict[str, Any]:
        x = torch.randn(self.shape, device=device).to(self.dtype)
        if self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        first, *vectors = _TRAINED[self.op]
        trained = {first: x, **{name: torch.randn(self.shape[1], device=device).to(self.dtype) for name in vectors}}
        fixed = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in self.options.items()}
        return {**{key: value.requires_grad_(self.mode != "forward") for key, value in trained.items()}, **fixed}

    def call(self, op: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], object]:
        if self.mode in ("forward", "recorded"):
            return lambda: op(**arguments)
        trained, y = [arguments[name] for name in _TRAINED[self.op]], op(**arguments)
        dy = torch.randn_like(y)
        if self.mode == "gradient":
            return lambda: torch.autograd.grad(y, trained, dy, retain_graph=True)
        return lambda: torch.autograd.grad(op(**arguments), trained, dy)

    def compulsory_bytes(self, op: Callable[..., Any], arguments: dict[str, Any]) -> int:
        """Forward reads x and writes y. Backward reads dy and writes dx; bias_act's and the norms' read one more."""
        x: Tensor = arguments[_TRAINED[self.op][0]]
        forward: int = x.numel() + op(**arguments).numel()
        backward = forward + x.numel() * (self.op not in ("upfirdn2d", "filtered_lrelu"))
        return {"backward": forward + backward, "gradient": backward}.get(self.mode, forward) * x.element_size()


AnyCase = Union[Case, ListCase]


def _bias_act_cases() -> list[Case]:
    options = {"act": "lrelu", "clamp": 256}
    large = [
        Case("bias_act", "", torch.float16, (16, 128, 256, 256), options),
        Case("bias_act", "", torch.float16, (16, 128, 256, 256), options, channels_last=True),
        Case("bias_act", "", torch.float32, (16, 128, 256, 256), options),
        Case("bias_act", "", torch.float16, (8, 32, 1024, 1024), options),
        Case("bias_act", "", torch.float16, (16, 128, 257, 257), options),
    ]
    call = Case("bias_act", "per call", torch.float16, (4, 8, 16, 16), options, host_bound=True)
    both_ways = [case._replace(mode=mode) for case in large for mode in ("forward", "backward")]
    return [*both_ways, call, call._replace(mode="recorded")]


def _upfirdn2d_cases() -> list[Case]:
    half, single = torch.float16, torch.float32
    blur, twelve = setup_filter([1, 3, 3, 1]), low_pass(12)

    def case(label: str, dtype: torch.dtype, shape: tuple[int, int, int, int], **options: Any) -> Case:
        return Case("upfirdn2d", label, dtype, shape, {"f": blur, **options})

    odd = case("blur", half, (16, 128, 257, 257), padding=1)
    return [
        odd,
        odd._replace(channels_last=True),
        odd._replace(dtype=single),
        case("blur pad 2", half, (8, 32, 1024, 1024), padding=2),
        *(case("up 2", dtype, (16, 128, 128, 128), up=2, padding=[2, 1, 2, 1]) for dtype in (half, single)),
        *(case("down 2", dtype, (16, 128, 256, 256), down=2, padding=1) for dtype in (half, single)),
        case("blur", single, (256, 512, 17, 17), padding=1),
        case("12 taps up 2", single, (32, 3, 512, 512), f=twelve, up=2, padding=[6, 5, 6, 5]),
        case("12 taps down 2", single, (32, 3, 1048, 1048), f=twelve, down=2, padding=-1),
        case("per call", half, (4, 8, 17, 17), padding=1)._replace(host_bound=True),
    ]


# The 1024 generators. Per layer: up, output side, then channels and left padding in -T, and the same in -R.
_STYLEGAN3_LAYERS = [
    (2, 36, 512, 9, 1024, 11),
    (2, 36, 512, 9, 1024, 11),
    (4, 52, 512, -6, 1024, -2),
    (2, 52, 512, 9, 1024, 11),
    (4, 84, 512, -6, 1024, -2),
    (4, 148, 512, -6, 1024, -2),
    (2, 148, 512, 9, 1024, 11),
    (4, 276, 323, -6, 645, -2),
    (2, 276, 203, 9, 406, 11),
    (4, 532, 128, -6, 256, -2),
    (4, 1044, 81, -6, 161, -2),
    (2, 1044, 51, 9, 102, 11),
    (2, 1044, 32, 9, 64, 11),
    (2, 1024, 32, -11, 64, -9),
]


def low_pass(taps: int, radial: bool = False) -> Tensor:
    """A windowed sinc with negative lobes like StyleGAN3's: separable, or a function of the radius."""
    offsets = (torch.arange(taps, dtype=torch.float64) - (taps - 1) / 2) / taps
    radius = (offsets[:, None] ** 2 + offsets**2).sqrt() if radial else offsets.abs()
    window = torch.cos(math.pi * radius.clamp(max=0.55) / 1.1)
    return setup_filter(torch.sin(14 * radius) / radius * window, separable=not radial)


def _stylegan3_cases(network: str) -> list[Case]:
    rotating, side = network == "R", 36
    layers = []
    for index, (up, output, *by_network) in enumerate(_STYLEGAN3_LAYERS):
        channels, before = by_network[2:] if rotating else by_network[:2]
        side += 0 if rotating else 2  # The 3x3 convolutions of -T pad by 2.
        options = {"fu": low_pass(6 * up), "fd": low_pass(12, rotating and index < 12), "up": up, "down": 2}
        options.update(padding=[before, before - up + 1] * 2, clamp=256)
        layers.append((torch.float32 if index < 5 else torch.float16, (4, channels, side, side), options))
        side = output
    layers.append((torch.float16, (4, 3, side, side), {"gain": 1, "slope": 1, "clamp": 256}))
    return [
        Case("filtered_lrelu", f"{network} layer {index}", *layer, mode=mode, group=f"StyleGAN3-{network} {mode}")
        for mode in ("forward", "backward")
        for index, layer in enumerate(layers)
    ]


def _norm_cases() -> list[Case]:
    return [
        Case(op, "", torch.bfloat16, shape, {"normalized_shape": shape[1:], "eps": 1e-5}, mode=mode)
        for op in ("layer_norm", "rms_norm")
        for shape in ((65536, 1024), (16384, 4096), (8192, 8192))
        for mode in ("forward", "gradient")
    ]


def _group_norm_cases() -> list[Case]:
    """The first has groups that one block can hold. The second's are read twice."""
    return [
        Case("group_norm", "swish", dtype, shape, {"num_groups": 32, "act": "swish"}, channels_last=True, mode=mode)
        for shape in ((512, 128, 32, 32), (8, 128, 256, 256))
        for dtype, mode in ((torch.float32, "forward"), (torch.float16, "forward"), (torch.float32, "gradient"))
    ]


def all_cases() -> list[AnyCase]:
    layers = _stylegan3_cases("T") + _stylegan3_cases("R")
    samples = [case._replace(label=case.label[0], group="") for case in layers if case.label.endswith("layer 8")]
    norms = _norm_cases() + _group_norm_cases()
    return [*_bias_act_cases(), *_upfirdn2d_cases(), *samples, *norms, *list_cases(), *layers]
