"""DistributedDataParallel under torchrun. On a GPU the two ranks share it, and the later steps are CUDA graphs."""

from pathlib import Path

import pytest

from tests.helpers import LEAVE_GLOO, RUN, TORCHRUN, needs_torch, needs_torchrun, output_of

PROGRAM = """
import copy, os, pytest, sys, torch, fusedops
root, device, real = sys.argv[1:]
sys.path += [root, os.getcwd()]
from fusedops.graphs import cuda
from fusedops.networks import checks, patching
from fusedops.ops import modulated_conv2d
from tests import host
from tests.networks import families
if device == "cpu":
    host.Machine(host.build()).install(pytest.MonkeyPatch())
torch.backends.cudnn.allow_tf32, modulated_conv2d.tf32_switches = False, lambda: (True, False)
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
builders = families.build, families.build_discriminator
plain = [build(real or "stylegan2", bool(real), device).train().requires_grad_() for build in builders]
patching._everywhere = False
fast, results = [fusedops.accelerate(copy.deepcopy(network)) for network in plain], []
torch.manual_seed(torch.distributed.get_rank())
z = families.latents(plain[0])
for networks in (plain, fast):
    G, D = (torch.nn.parallel.DistributedDataParallel(network, broadcast_buffers=False) for network in networks)
    parameters = [*G.parameters(), *D.parameters()]
    for _ in range(2 if device == "cpu" else 5):
        D(G(z, None, noise_mode="const"), None).square().sum().backward()
    results.append(torch.cat([p.grad.flatten() for p in parameters]))
    torch.optim.Adam(parameters).step()
    for network in networks if real else ():
        sys.modules["torch_utils.misc"].check_ddp_consistency(network, ignore_regex=".*w_avg")
first = results[1].clone()
torch.distributed.broadcast(first, 0)
assert torch.equal(first, results[1]) and 0 < families.difference(results[1], results[0]) < 1e-3
assert families.has_backward_graphs() == (device == "cuda" and cuda.IS_SUPPORTED) and not checks.distrusted
print("agree")
"""


@needs_torch(2, 0)
@needs_torchrun
@pytest.mark.usefixtures("checked")
def test_two_ranks_share_the_authors_gradients(kernel_device, tmp_path, request):
    (tmp_path / "ranks.py").write_text(PROGRAM + LEAVE_GLOO)
    real = request.config.getoption("--family")
    real = real if real in ("ada", "stylegan2") else ""
    command = *TORCHRUN, tmp_path / "ranks.py", Path(__file__).resolve().parents[2], kernel_device.type, real
    assert output_of(*RUN * bool(real), *command, cwd=Path.cwd() if real else tmp_path).count("agree") == 2
