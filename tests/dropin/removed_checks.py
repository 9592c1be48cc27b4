"""A program that evaluates removed_checks.txt and removed_calls.txt, and prints each line's value as JSON.

It imports nothing of fusedops, so it also runs on the old libraries themselves.
"""

import importlib
import io
import json
import math
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

M = np.array([[1.0, 2.0], [3.0, 4.0]])
SPD = np.array([[2.0, 1.0], [1.0, 2.0]])
RGB = np.arange(300).reshape(10, 10, 3).astype(np.uint8)
FLAT = np.ones((10, 10, 3)) * [0, 0.5, 1]
DOT = np.uint8([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
STRIPES = Image.fromarray(np.uint8([[0, 255] * 5] * 10))
T, TSPD = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), torch.tensor(SPD.tolist())
# Awkward inputs: odd sizes, narrow and signed dtypes, and values beyond 0 to 1.
_numbers = np.random.RandomState(0)
NOISE, WIDE = _numbers.rand(17, 15), _numbers.randn(9, 7) * 40
PHOTO, GREY = (_numbers.randint(0, 256, shape).astype(np.uint8) for shape in ((17, 15, 3), (17, 15)))
COLOURS, MASK = _numbers.rand(17, 15, 3), _numbers.rand(17, 15) > 0.4
RGBA, SIGNED = np.dstack([PHOTO, GREY]), (GREY - 128.0).astype(np.int8)
CUBE, SQUARE = torch.tensor(_numbers.randn(2, 5, 5, 3)).float(), _numbers.randn(4, 4)
WEIGHT = torch.ones(1, requires_grad=True)
WEIGHT.grad = torch.ones(1)


def close(got, want):
    return np.allclose(np.array(got.tolist() if hasattr(got, "tolist") else got), np.array(want), atol=1e-5)


def raises(kind, function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            function(*arguments)
        except kind:
            return True
    return False


def run(code):
    names = {}
    exec(code, names)
    return names["ok"]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    file.seek(0)
    return file


def is_blended(image):
    return len(np.unique(image)) > 2


def draw():
    return ImageDraw.Draw(Image.new("L", (1, 1)))


def bitmap_font():
    return getattr(ImageFont, "load_default_imagefont", ImageFont.load_default)()


def dejavu():
    import matplotlib

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 20, layout_engine=0)


def pyplot():
    return importlib.import_module("matplotlib.pyplot")


def axes():
    return pyplot().subplots()[1]


def first_tick_label():
    pyplot().gcf().canvas.draw()
    return pyplot().gca().get_xticklabels()[0].get_text()


def red_canvas():
    canvas = pyplot().figure(figsize=(1, 1), dpi=2, facecolor="red", edgecolor="red").canvas
    canvas.draw()
    return canvas


def title_passed_on(canvas):
    titles = []
    canvas.manager.set_window_title = titles.append
    canvas.set_window_title("a")
    return titles


def saved(value):
    file = Path(f"{type(value).__name__}.pt").absolute()
    torch.save(value, str(file))
    return file.as_uri()


def is_deterministic_after(switch, mode):
    switch(mode)
    return (vars(torch).get("are_deterministic_algorithms_enabled") or torch.is_deterministic)()


def profiled(profile):
    with profile:
        T + 1
    return [event.name for event in profile.function_events]


def double(x):
    return x * 2


class Doubler(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pass


def scripted(script_method):
    class Tripler(torch.jit.ScriptModule):
        @script_method
        def forward(self, x):
            return x * 3

    return Tripler()


def optimizer():
    return torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)


def next_rate(scheduler, *arguments):
    schedule = scheduler(optimizer(), *arguments, verbose=False)
    schedule.optimizer.step()
    schedule.step()
    return schedule.get_last_lr()[0]


def reread(save, *arguments, **options):
    save("saved.png", *arguments, **options)
    return Image.open("saved.png")


def seeded(function, *arguments):
    random.seed(0)
    torch.manual_seed(0)
    return function(*arguments)


def plain(value):
    """As JSON holds it. A number keeps its kind, and an array its dtype and shape."""
    if isinstance(value, Image.Image):
        return [value.mode, plain(np.array(value))]
    if isinstance(value, torch.Tensor):
        return plain(value.detach().numpy())
    if isinstance(value, (np.ndarray, np.generic)):
        numbers = np.asarray(value).ravel()
        numbers = np.stack([numbers.real, numbers.imag]).ravel() if numbers.dtype.kind == "c" else numbers
        return [f"{value.dtype} {value.shape}", numbers.tolist()]
    if isinstance(value, (tuple, list)):
        return [plain(item) for item in value]
    return value if isinstance(value, (bool, int, float, str, type(None))) else repr(value)


def lines_of(name):
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def outcome(line, convert):
    module, old, expression = line.split(None, 2)
    names = {**globals(), "math": math}
    first, *members = old.partition("(")[0].split(".")
    try:
        if old == "import":
            exec(f"import {module} as it" if "." in module else "", names)
        else:
            exec(f"from {module} import {first} as it", names)
            names["module"] = sys.modules.get(module)
            names["it"] = getattr(names["it"], members[0], None) if members else names["it"]
        return {"value": convert(eval(expression, names))}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    checks = {" ".join(line.split()[:2]): outcome(line, bool) for line in lines_of("removed_checks.txt")}
    print(json.dumps([checks, {line: outcome(line, plain) for line in lines_of("removed_calls.txt")}]))
