"""usage: launching.py MODULE ops | again CALLS

Drives a `_C` that is linked with recorder.cpp. `ops` calls every op on CPU tensors, and saves the binding's arguments
in the file `calls`. `again` gives it those very numbers and addresses.
"""

import importlib.util
import itertools
import pickle
import sys
from pathlib import Path


class Address:
    def __init__(self, tensor):
        self.address = tensor.data_ptr()

    def data_ptr(self):
        return self.address

    def numel(self):
        return 0


def call_ops(torch, fusedops):
    def twice(function, *tensors, **options):
        """The second call repeats a recorded launch."""
        for _ in range(2):
            y = function(*tensors, **options)
            if y.requires_grad:
                y.backward(torch.empty_like(y))

    short, long = fusedops.setup_filter([1, 3, 3, 1]), fusedops.setup_filter(list(range(1, 13)))
    layouts = (torch.contiguous_format, torch.channels_last)
    shapes = ((2, 3, 9, 9), (2, 64, 128, 128), (4, 33, 65, 131))
    for dtype, layout, shape in itertools.product((torch.half, torch.bfloat16, torch.float), layouts, shapes):
        x = torch.empty(shape, dtype=dtype, memory_format=layout).requires_grad_()
        b, w = (x.new_empty(size).requires_grad_() for size in (shape[1], shape[3]))
        twice(fusedops.bias_act, x, b, act="lrelu", clamp=256)
        for resample, f in itertools.product((fusedops.upsample2d, fusedops.downsample2d), (short, long)):
            twice(resample, x, f)
        for down in (long, long[:, None] * long):
            twice(fusedops.filtered_lrelu, x, long, down, b, up=2, down=2, padding=11, clamp=256)
        twice(fusedops.layer_norm, x, shape[3], w, w)
        twice(fusedops.rms_norm, x, shape[3], w)
        with torch.no_grad():
            twice(fusedops.styled_act, x, bias=b)
    with torch.no_grad():
        twice(fusedops.modulated_conv2d, *(torch.zeros(s).half() for s in ((2, 8, 4, 4), (8, 8, 3, 3), (2, 8))))
    parameters = [torch.zeros(size, dtype=dtype) for size in (1, 70_001) for dtype in (torch.half, torch.float)]
    for p in parameters:
        p.grad = torch.ones_like(p)
    for name in fusedops.optim.__all__:
        if name.startswith("Fused"):
            getattr(fusedops.optim, name)(parameters, lr=0.1).step()
    fusedops.optim.clip_grad_norm_(parameters, 1)


def call_private_ops(torch):
    from fusedops.ops import modulated_conv2d, packing, softmax, styled_act
    from fusedops.ops.training import modulate, residual_block
    from fusedops.ops.training import styled_act as trained_pass

    for dtype, keys in itertools.product((torch.half, torch.bfloat16), (20, 40_001)):
        x, settings = torch.empty(2, 3, 4, keys, dtype=dtype), softmax.Settings(0.5, False)
        softmax.backward(x, softmax.forward(x, torch.zeros(2, 1, 4, keys, dtype=torch.bool), settings), settings)
    packing.Packed([torch.zeros(5000)] * 200).compare(torch.tensor(False))
    x, weight, styles = (torch.zeros(shape, requires_grad=True) for shape in ((2, 8, 4, 4), (3, 8, 1, 1), (2, 8)))
    shared = modulate.share(modulated_conv2d.Modulation(weight, styles), torch.half)
    blurred = residual_block.activate_and_blur(x, None, torch.ones(4, 4), residual_block.Leak())
    (blurred.sum() + residual_block.activate_and_add(x, None, x, residual_block.Leak()).sum()).backward()
    for rgb in (None, styled_act.ToRgb(weight.flatten(1), styles)):
        made = trained_pass.evaluate(x, styled_act.Activation(8), modulated_conv2d.input_for(shared), rgb)
        total = sum(result.sum() for result in made if result is not None)
        torch.autograd.grad(total, x, create_graph=True)[0].sum().backward(retain_graph=True)


def record(binary):
    import torch

    import fusedops
    from fusedops import _native

    def listen(name, fields):
        calls.append((name, [Address(field) if isinstance(field, torch.Tensor) else field for field in fields]))

    calls = []
    vars(_native).update(serves=lambda x: True, has_tensor_cores=lambda x: True, processors=lambda x: 132)
    vars(_native).update(current_device=lambda: -1, raw_stream=lambda device: 1 << 40)
    _native.adopt(binary)
    launch = _native.launch
    _native.launch = lambda name, x, *fields: (listen(name, fields), launch(name, x, *fields))
    call_ops(torch, fusedops)
    call_private_ops(torch)
    Path("calls").write_bytes(pickle.dumps(calls))


if __name__ == "__main__":
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", sys.argv[1]))
    if sys.argv[2] == "ops":
        record(module)
    else:
        for launcher, values in pickle.loads(Path(sys.argv[3]).read_bytes()):
            assert getattr(module, launcher)(0, 1 << 40, *values) is None
