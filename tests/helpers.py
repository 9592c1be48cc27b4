"""The one tolerance table, and ways to lay a tensor out."""

import gc
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from fusedops._compat import TORCH_VERSION

# Largest error allowed, as a share of the largest expected value: about two roundings in 16 bits, and a short sum's
# worth in 32 and 64.
TOLERANCE = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2, torch.float32: 3e-6, torch.float64: 1e-13}
DTYPES = [pytest.param(dtype, id=str(dtype)[6:]) for dtype in TOLERANCE]
LAYOUTS = ["contiguous", "channels_last", "misaligned", "sliced", "transposed"]
RUN = ("-m", "fusedops", "run")
# Two ranks on a free port of this machine.
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc_per_node=2",
    "--rdzv_backend=c10d",
    "--rdzv_endpoint=127.0.0.1:0",
    "--local_addr=127.0.0.1",
)
# Ends a program whose ranks have used gloo. Its worker thread may still hold the last tensor, even after
# `destroy_process_group`, and freeing that while Python shuts down aborts the process. Plain torch does so too.
LEAVE_GLOO = """
import os, sys, torch
sys.stdout.flush()
if torch.distributed.is_initialized():
    torch.distributed.barrier()
os._exit(0)
"""
needs_torchrun = pytest.mark.skipif(
    sys.platform == "win32", reason="torchrun needs libuv, which torch for Windows lacks, whatever USE_LIBUV says"
)

needs_libraries = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("matplotlib", "PIL", "scipy", "skimage", "torchvision"))),
    reason="needs the libraries of tests/libraries.txt",
)


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH_VERSION, reason=f"needs torch {version[0]}.{version[1]}")


def skip_without_convolutions(dtype, device):
    if device.type == "cpu" and dtype in (torch.float16, torch.bfloat16) and TORCH_VERSION < (2, 2):
        pytest.skip("this torch has no 16-bit convolution on the CPU")


def skip_without_channels_last(device):
    """The fused blur reads channels-last. Other layouts take more launches, to the same result."""
    x = torch.ones(2, 8, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    if torch.nn.functional.conv2d(x, x, padding=1).is_contiguous():
        pytest.skip("this torch's convolution does not keep channels-last here")


def assert_close(got, want, dtype=None):
    assert got.shape == want.shape
    if want.numel():
        got_64, want = got.detach().cpu().double(), want.detach().cpu().double()
        assert (got_64 - want).abs().max().item() <= TOLERANCE[dtype or got.dtype] * want.abs().max().item()


def random(shape, dtype, device, layout="contiguous"):
    """Normal values. Whatever lies between them in memory is NaN, so that reading it shows."""
    values = torch.randn(shape).to(device=device, dtype=dtype)

    def poison(*size):
        return torch.full(size, float("nan")).to(device=device, dtype=dtype)

    if layout == "channels_last":
        order = [0, *range(2, len(shape)), 1]
        return values.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])
    if layout == "misaligned":
        return poison(values.numel() + 2)[1:-1].view(shape).copy_(values)
    if layout == "sliced":
        return poison(*(size + 2 for size in shape))[(slice(1, -1),) * len(shape)].copy_(values)
    if layout == "transposed":
        return values.transpose(-1, -2).contiguous().transpose(-1, -2)
    return values


def exact(tensor):
    """The same values as a float64 leaf on the CPU."""
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def derivatives(y, inputs, dy, ddx):
    """y, its gradients, and the gradients of <dx, ddx> for dy and the inputs."""
    dy = dy.detach().requires_grad_()
    first = torch.autograd.grad(y, inputs, dy, create_graph=True)
    second = torch.autograd.grad(first[0], [dy, *inputs], ddx, allow_unused=True)
    return [y, *first, *(torch.zeros_like(x) if g is None else g for x, g in zip([dy, *inputs], second))]


def python_objects():
    """Blocks that Python has allocated, less its cache of attribute names."""
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    return sys.getallocatedblocks()


def python(*arguments, cwd=None, executable=sys.executable, **environment):
    """Run this environment's Python and return the finished process."""
    return subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{key: str(value) for key, value in environment.items()}},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )


def output_of(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()
