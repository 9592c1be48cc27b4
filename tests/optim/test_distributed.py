import pytest
import torch

from tests.helpers import LEAVE_GLOO, TORCHRUN, assert_close, needs_torch, needs_torchrun, output_of

SCRIPT = """
import os, sys, torch, fusedops
from torch import distributed, nn

class Resample(nn.Module):
    def forward(self, x):
        f = fusedops.setup_filter(list(range(1, 13)), x.device)
        return fusedops.filter2d(fusedops.filtered_lrelu(x, f, f, up=2, down=2, padding=[11, 10, 11, 10]), f)

device, rank, ranks = sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    distributed.init_process_group("gloo")
results = {}
for name in fusedops.optim.__all__:
    if name.startswith("Fused"):
        torch.manual_seed(0)
        layers = [fusedops.nn.FusedLeakyReLU(4), Resample(), fusedops.nn.FusedLayerNorm(8), fusedops.nn.FusedRMSNorm(8)]
        network = nn.Sequential(*layers).to(device)
        wrapped = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True) if ranks > 1 else network
        optimizer = getattr(fusedops.optim, name)(network.parameters(), lr=0.01)
        for x, target in torch.randn(3, 2, 6, 4, 8, 8).to(device):
            optimizer.zero_grad()
            (wrapped(x[rank::ranks]) - target[rank::ranks]).square().mean().backward()
            fusedops.optim.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
        results[name] = nn.utils.parameters_to_vector(network.parameters()).detach().cpu()
torch.save(results, f"{rank}-of-{ranks}.pt")
"""


@needs_torch(2, 0)
@needs_torchrun
@pytest.mark.heavy
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_processes_train_as_one(tmp_path, place):
    (tmp_path / "train.py").write_text(SCRIPT + LEAVE_GLOO)
    output_of("train.py", place, cwd=tmp_path)
    output_of(*TORCHRUN, "train.py", place, cwd=tmp_path)
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert len(alone) == 5
    for name, want in alone.items():
        assert torch.equal(first[name], second[name])
        assert_close(first[name], want)
