"""A packed copy has every bit of its tensors, and any changed bit shows."""

import pytest
import torch

from fusedops.ops.packing import Packed
from tests.helpers import needs_torch

pytestmark = needs_torch(2, 0)
SIZES = {
    "one": [5],
    "around a chunk": [1, 4095, 0, 4096, 4097, 0, 0, 9000, 0],
    "three launches": [size % 7 for size in range(400)],
    "an empty launch": [0] * 192 + [3],
}


def differs(packed, device):
    flag = torch.zeros((), dtype=torch.bool, device=device)
    packed.compare(flag)
    return bool(flag)


@pytest.mark.parametrize("sizes", SIZES.values(), ids=list(SIZES))
def test_each_tensors_first_and_last_bit(kernel_device, launches, sizes):
    torch.manual_seed(0)
    bits = [torch.randint(-(2**31), 2**31, (size + 1,), device=kernel_device).int()[1:] for size in sizes]
    packed = Packed([each.view(torch.float32) for each in bits])
    assert launches == ["pack"]
    assert torch.equal(packed.bits, torch.cat(bits))
    for each in [each for each in bits if len(each)][:: 1 + len(sizes) // 10]:
        for index, bit in (0, 1), (-1, -(2**31)):
            each[index] ^= bit
            assert differs(packed, kernel_device)
            each[index] ^= bit
    assert not differs(packed, kernel_device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_dtype_and_layout(kernel_device, dtype, count, is_transposed):
    tensors = [torch.randn(3, 4, device=kernel_device).to(dtype) for _ in range(count)]
    tensors[-1] = tensors[-1].t() if is_transposed else tensors[-1]
    packed = Packed(tensors)
    assert torch.equal(packed.bits.view(dtype), torch.cat([tensor.flatten() for tensor in tensors]))
    tensors[-1][1, 2] = float("nan")
    assert differs(packed, kernel_device)
    packed = Packed(tensors)
    packed.bits = packed.bits.cpu()
    assert not differs(packed, kernel_device)


def test_the_same_memory_in_another_order_differs(kernel_device):
    weight = torch.nn.Parameter(torch.randn(3, 3, device=kernel_device))
    packed = Packed([weight])
    weight.data = weight.data.t()
    assert differs(packed, kernel_device)
