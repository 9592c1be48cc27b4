"""apex.parallel in two processes, against one process that has both batches."""

import pytest

from tests.helpers import LEAVE_GLOO, RUN, TORCHRUN, needs_torch, needs_torchrun, output_of

SCRIPT = """
import copy, sys, torch
from torch import distributed, nn
from apex import amp, parallel

distributed.init_process_group("gloo")
device, rank = sys.argv[1], distributed.get_rank()
torch.backends.cudnn.allow_tf32 = False

class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(5, 1) for _ in range(3))

def agree(first, second, tolerance=1e-5):
    for a, b in zip(first, second):
        assert (a is None and b is None) or torch.allclose(a, b, atol=tolerance), (a, b)

def gradients(model):
    return [p.grad for p in model.parameters()]

# The ranks start apart, have batches of different sizes, use different heads, and never call the wrapper.
alone, own = Network(0).to(device), Network(rank).to(device)
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (alone, own)]
group = parallel.create_syncbn_process_group(2)
wrapper = parallel.DistributedDataParallel(parallel.convert_syncbn_model(own), message_size=8)
assert type(own.body[1]) is parallel.SyncBatchNorm
parts = [slice(0, 2), slice(2, 7)]
torch.manual_seed(2)
for step, x in enumerate(torch.randn(4, 7, 3, 5).to(device) + 3):
    hidden = alone.body(x)
    (sum(head(hidden[part]).square().sum() for head, part in zip(alone.heads, parts)) / 20).backward()
    (wrapper.enable_allreduce if step % 2 else wrapper.disable_allreduce)()
    (own.heads[rank](own.body(x[parts[rank]])).square().sum() / 10).backward()
    if step % 2:
        agree(gradients(alone), gradients(own))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
agree(alone.state_dict().values(), own.state_dict().values())
agree([alone.eval().body(x)], [copy.deepcopy(wrapper).eval().module.body(x)])

last = parallel.SyncBatchNorm(3, process_group=group, channel_last=True, fuse_relu=True).to(device)
part = x[parts[rank]].transpose(1, 2)
agree([last(part, part)], [(nn.BatchNorm1d(3).to(device)(x) + x).relu()[parts[rank]].transpose(1, 2)])

for options, want in [({"gradient_average": False}, 3), ({"gradient_predivide_factor": 4}, 1.5)]:
    layer = parallel.DistributedDataParallel(nn.Linear(1, 1).to(device), allreduce_always_fp32=True, **options)
    layer(x.new_full((1,), rank + 1)).backward()
    assert layer.module.weight.grad.item() == want
value = x.new_full((1,), rank)
parallel.Reducer([[value]]).reduce()
assert value.item() == 0.5

# Under O2 the masters stay equal, and an overflow on one rank makes both skip.
for wrap in (parallel.DistributedDataParallel, nn.parallel.DistributedDataParallel):
    torch.manual_seed(rank)
    model = nn.Linear(4, 4).to(device)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O2", max_loss_scale=8)
    model = wrap(model)
    for step in range(3):
        x = torch.randn(2, 4).to(device) * (1e6 if step == rank == 1 else 1)
        with amp.scale_loss(model(x).sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 4, "unskipped": 1}
    for master in amp.master_params(optimizer):
        first = master.detach().clone()
        distributed.broadcast(first, 0)
        assert torch.equal(first, master)
open(f"passed-{rank}", "w").close()
"""


@needs_torch(2, 4)
@needs_torchrun
@pytest.mark.heavy
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_train_as_one(tmp_path, place):
    (tmp_path / "train.py").write_text(SCRIPT + LEAVE_GLOO)
    output_of(*RUN, *TORCHRUN, "train.py", place, cwd=tmp_path)
    assert len(list(tmp_path.glob("passed-*"))) == 2
