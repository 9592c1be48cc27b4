"""DistributedDataParallel under torchrun. On a GPU the two ranks share it, and the later steps are CUDA graphs."""

from pathlib import Path

import pytest

from tests.helpers import LEAVE_GLOO, RUN, TORCHRUN, needs_torch, needs_torchrun, output_of

PROGRAM = """
import copy, os, pytest, sys, torch, fusedops
root, device, real = sys.argv[1:]
sys.path += [root, os.getcwd()]
from fusedops.graphs import cuda
from fusedops.networks.state import learned, scope
from fusedops.ops import modulated_conv2d
from tests import host
from tests.networks import families
families.make_plain_ops_a_judge(pytest.MonkeyPatch())
if device == "cpu":
    host.Machine(host.build()).install(pytest.MonkeyPatch())
torch.backends.cudnn.allow_tf32, modulated_conv2d.tf32_switches = False, lambda: (True, False)
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
builders = families.build, families.build_discriminator
plain = [build(real or "stylegan2", bool(real), device).train().requires_grad_() for build in builders]
scope.is_everything = False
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
assert families.has_backward_graphs() == (device == "cuda" and cuda.IS_SUPPORTED) and not learned.distrusted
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


SHARDED = """
import copy, os, pytest, sys, torch, fusedops
root, device = sys.argv[1:]
sys.path.append(root)
from torch.distributed.fsdp import fully_shard
from fusedops.networks.state import learned
from fusedops.ops import modulated_conv2d
from tests import host
from tests.networks import families
families.make_plain_ops_a_judge(pytest.MonkeyPatch())
if device == "cpu":
    host.Machine(host.build()).install(pytest.MonkeyPatch())
torch.backends.cudnn.allow_tf32, modulated_conv2d.tf32_switches = False, lambda: (True, False)
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1)
plain = families.build_discriminator("stylegan2", False, device).requires_grad_()
fast = copy.deepcopy(plain)
mesh = torch.distributed.device_mesh.init_device_mesh(device, (1,))
fusedops.accelerate(fully_shard(fast, mesh=mesh, reshard_after_forward=True))
for step in range(2 if device == "cpu" else 48):
    images, gradients = torch.randn(2, 3, 16, 16, device=device), []
    for network in (plain, fast):
        network.zero_grad()
        loss = network(images, None).square().sum()
        taken = [torch.full([step * 500], 7.0, device=device) for _ in range(step % 5)]  # Where the weights were.
        loss.backward()
        whole = [p.grad.full_tensor() if network is fast else p.grad for p in network.parameters()]
        gradients.append(torch.cat([gradient.flatten() for gradient in whole]))
    assert families.difference(gradients[1], gradients[0]) < 1e-2
assert not learned.distrusted
print("agree")
"""


@needs_torch(2, 11)
@needs_torchrun
def test_fsdp_may_free_the_weights_between_the_passes(kernel_device, tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED + LEAVE_GLOO)
    arguments = tmp_path / "sharded.py", Path(__file__).resolve().parents[2], kernel_device.type
    assert output_of(*arguments, cwd=tmp_path, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo").endswith("agree")
