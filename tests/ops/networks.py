"""One small layer per op, for tests of what every op must do."""

import pytest
import torch

import fusedops
from fusedops.bench.cases import low_pass
from fusedops.dropin import nvidia, rosinality
from tests.helpers import assert_close

CHANNELS, WIDTH = 4, 16
OPS = {
    "bias_act": lambda m, x: fusedops.bias_act(x, m.b, act="lrelu", clamp=1.7),
    "bias_act-selu": lambda m, x: fusedops.bias_act(x, m.b, act="selu"),
    "upfirdn2d": lambda m, x: fusedops.upsample2d(x + m.b[:, None, None].to(x.dtype), m.blur),
    "filtered_lrelu": lambda m, x: fusedops.filtered_lrelu(x, m.f, m.f, m.b, 2, 2, [9, 8, 9, 8], clamp=2),
    "group_norm": lambda m, x: fusedops.group_norm(x, 2, m.w[:CHANNELS], m.b, act="swish"),
    "layer_norm": lambda m, x: fusedops.layer_norm(x, WIDTH, m.w, m.b.repeat(WIDTH // CHANNELS)),
    "rms_norm": lambda m, x: fusedops.rms_norm(x, [WIDTH], m.w + m.b.sum(), memory_efficient=True),
}
# With a gradient these are chains of other ops, and so do not repeat their kernels' results bit for bit.
CHAINS = {
    "styled_act": lambda m, x: fusedops.styled_act(
        x, bias=m.b, styles=m.w[:CHANNELS].expand(x.shape[0], -1), clamp=1.7
    ),
    "modulated_conv2d": lambda m, x: fusedops.modulated_conv2d(
        x, m.blur[:3, :3] + m.w.view(CHANNELS, -1, 1, 1), (m.b + 1).expand(x.shape[0], -1), demodulate=False
    ),
}
every_op = pytest.mark.parametrize("name", OPS)
every_function = pytest.mark.parametrize("name", [*OPS, *CHAINS])


class Layer(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.b, self.w = torch.nn.Parameter(torch.rand(CHANNELS) / 4), torch.nn.Parameter(torch.rand(WIDTH) + 1)
        self.register_buffer("f", low_pass(12))
        self.register_buffer("blur", fusedops.setup_filter([1, 3, 2, 1]))

    def forward(self, x):
        return (OPS.get(self.name) or CHAINS[self.name])(self, x)


class _ThroughPlugins(torch.autograd.Function):
    """Brings its own gradient, as the repositories' wrappers do."""

    @staticmethod
    def forward(ctx, x, b, f, blur):
        absent = x.new_empty(0)
        y = nvidia.bias_act(x, b, absent, absent, absent, 0, 1, 3, 0.2, 1.5, -1.0)
        z, signs, _ = nvidia.filtered_lrelu(
            y, f, f, b * 0, absent, 2, 2, 11, 10, 11, 10, 0, 0, 1.0, 0.2, 9.0, False, True
        )
        ctx.save_for_backward(y, signs, f, blur)
        return nvidia.upfirdn2d(z, blur, 1, 1, 1, 1, 2, 1, 2, 1, False, 1.0)

    @staticmethod
    def backward(ctx, dy):
        y, signs, f, blur = ctx.saved_tensors
        absent, planes = y.new_empty(0), dy.reshape(-1, *dy.shape[2:], 1)
        dy = rosinality.upfirdn2d(planes, blur.flip([0, 1]), 1, 1, 1, 1, 1, 2, 1, 2).reshape(y.shape)
        dy = nvidia.filtered_lrelu(
            dy, f, f, y.new_zeros(CHANNELS), signs, 2, 2, 11, 10, 11, 10, 0, 0, 1.0, 0.2, 9.0, True, False
        )[0]
        dx = rosinality.fused_bias_act(dy, absent, y, 3, 1, 0.2, 1.5)
        return dx, dx.sum([0, 2, 3]), None, None


class PluginLayer(Layer):
    def forward(self, x):
        return _ThroughPlugins.apply(x, self.b, self.f, self.blur)


def make_layer(name, device):
    """`name` is one of OPS, or "plugins"."""
    return (PluginLayer if name == "plugins" else Layer)(name).to(device)


def image(device, batch=2, height=12, dtype=torch.float32):
    return torch.randn(batch, CHANNELS, height, WIDTH).to(device, dtype).requires_grad_()


def outcome(function, layer, x):
    """The output, and the gradients for x and the bias."""
    y = function(x)
    dy = torch.arange(y.numel()).reshape(y.shape).float().cos().add(1).to(y)  # Sums of it do not cancel.
    return [y, *torch.autograd.grad(y, [x, layer.b], dy)]


def assert_same_outcome(function, layer, x):
    for got, want in zip(outcome(function, layer, x), outcome(layer, layer, x)):
        assert_close(got, want)
