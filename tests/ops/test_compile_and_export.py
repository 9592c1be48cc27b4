import contextlib
import io
import warnings

import pytest
import torch
from torch.jit._trace import trace  # torch 2.16 has dropped the public name.

import fusedops
from fusedops.ops import bias_act, filtered_lrelu, layer_norm, upfirdn2d
from tests.helpers import assert_close, needs_torch, output_of
from tests.ops.networks import OPS, Layer, assert_same_outcome, every_function, image, make_layer

pytestmark = pytest.mark.heavy


def compiled(function, device, **options):
    """Inductor takes many seconds for each graph on a CPU, so one test alone uses it there."""
    torch._dynamo.reset()
    return torch.compile(function, backend="inductor" if device.type == "cuda" else "aot_eager", **options)


@needs_torch(2, 4)
@every_function
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_forward_and_backward(device, name, dynamic):
    layer = Layer(name).to(device)
    function = compiled(layer, device, fullgraph=True, dynamic=dynamic)
    assert_same_outcome(function, layer, image(device))
    with torch._dynamo.config.patch(error_on_recompile=dynamic):
        assert_same_outcome(function, layer, image(device, 3, 21) if dynamic else image(device))


@needs_torch(2, 4)
def test_a_compiled_graph_launches_the_kernels(kernel_device, monkeypatch):
    layers, launched = torch.nn.ModuleList(map(Layer, OPS)).to(kernel_device), set()
    torch._dynamo.reset()
    function = torch.compile(lambda x: sum(layer(x).square().mean() for layer in layers), fullgraph=True)
    x = image(kernel_device).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    with monkeypatch.context() as spying:
        spying.setattr(fusedops._native, "listeners", [lambda name, _: launched.add(name)])
        got = torch.autograd.grad(function(x), x)[0]
    norms = {"layer_norm", "layer_norm_backward", "group_norm", "group_norm_backward"}
    assert launched == {"bias_act", "upfirdn2d", "filtered_lrelu", *norms}
    assert_close(got, torch.autograd.grad(sum(layer(x).square().mean() for layer in layers), x)[0])


@needs_torch(2, 4)
def test_the_first_use_may_be_inside_a_compiled_function():
    script = """
import torch, fusedops
function = torch.compile(lambda x: fusedops.bias_act(x, act="relu", gain=2), fullgraph=True, backend="aot_eager")
print(function(torch.tensor([-1.0, 3.0], device="cuda" if torch.cuda.is_available() else "cpu")).tolist())
"""
    assert output_of("-c", script) == "[0.0, 6.0]"


@needs_torch(2, 4)
@pytest.mark.parametrize("name", ["bias_act", "upfirdn2d", "filtered_lrelu", "norm"])
def test_opcheck(device, name):
    layer, x = Layer(name).to(device), image(device)
    formula, norm = bias_act.make_formula("lrelu", None, None, 2), layer_norm.Settings(16, 1e-5, True)
    resampling = upfirdn2d.Resampling(2, 2, 1, 1, 2, 1, 2, 1, False, 4.0)
    settings = filtered_lrelu.make_settings(2, 2, 9, 1.0, 0.2, 2, False)
    whole, kernel = {
        "bias_act": ((x, layer.b, 1, *formula), (x, x, None, None, 1, x.dtype, *formula._replace(order=1))),
        "upfirdn2d": ((x, layer.blur, *resampling),) * 2,
        "filtered_lrelu": (
            (x, layer.f, layer.f, layer.b, *settings),
            (x, layer.f, layer.f, None, None, False, *settings),
        ),
        "norm": ((x, layer.w, None, *norm), (x, layer.w, None, x.dtype, *norm)),
    }[name]
    kernel = tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in kernel)
    for operator, arguments in ((name, whole), (f"{name}_kernel", kernel)):
        results = torch.library.opcheck(getattr(torch.ops.fusedops, operator).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@needs_torch(2, 4)
def test_a_repositorys_wrapper_compiles(device):
    layer = make_layer("plugins", device)
    assert_same_outcome(compiled(layer, device), layer, image(device))


@needs_torch(2, 4)
def test_a_compiled_optimizer_step(device):
    results = []
    for wrap in (lambda step: step, lambda step: compiled(step, device)):
        p = torch.nn.Parameter(torch.arange(9.0, device=device))
        p.grad, step = p.detach().cos(), wrap(fusedops.optim.FusedAdam([p], 0.1).step)
        step(), step()
        results.append(p)
    assert_close(*results)


@needs_torch(2, 7)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", [*OPS, "plugins"])
def test_an_export_has_only_standard_ops(device, name, strict):
    if name == "plugins" and strict:
        pytest.skip("a strict export keeps the wrapper's own Function")
    layer, sizes = make_layer(name, device).eval(), [{0: torch.export.Dim("batch", max=1000)}]
    program = torch.export.export(layer, (image(device).detach(),), dynamic_shapes=sizes, strict=strict)
    assert not [node for node in program.graph.nodes if "fusedops" in str(node.target)]
    x = image(device, 3)
    assert_close(program.module()(x), layer(x))


@pytest.mark.parametrize(
    "exporter", [pytest.param("dynamo", marks=needs_torch(2, 7)), pytest.param("trace", marks=needs_torch(2, 5))]
)
def test_onnx(kernel_device, tmp_path, exporter):
    onnx, runtime, _ = map(pytest.importorskip, ["onnx", "onnxruntime", "onnxscript"])

    class Every(torch.nn.ModuleList):
        def forward(self, x):
            return tuple(layer(x) for layer in self)

    names = [*OPS, "plugins"] if exporter == "dynamo" else OPS
    network, path = Every(make_layer(name, kernel_device).eval() for name in names), str(tmp_path / "model.onnx")
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network, (image(kernel_device).detach(),), path, input_names=["x"], dynamo=exporter == "dynamo"
        )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = image(kernel_device)
    for got, want in zip(runtime.InferenceSession(path).run(None, {"x": x.detach().cpu().numpy()}), network(x)):
        assert_close(torch.from_numpy(got), want)


def test_traces_load_without_us(kernel_device, tmp_path):
    x = image(kernel_device, 3).detach()
    for name in OPS:
        layer = make_layer(name, kernel_device).eval()
        trace(layer, image(kernel_device).detach()).save(str(tmp_path / f"{name}.trace"))
        torch.save((x, layer(x).detach()), str(tmp_path / f"{name}.pair"))
    script = """
import sys, torch
sys.modules["fusedops"] = None
torch.backends.cudnn.allow_tf32 = False
for name in sys.argv[1:]:
    x, y = torch.load(name + ".pair")
    print(torch.allclose(torch.jit._serialization.load(name + ".trace")(x), y, atol=1e-5))
"""
    assert output_of("-c", script, *OPS, cwd=tmp_path).split() == ["True"] * len(OPS)


def test_a_traced_wrapper_records_no_constant(kernel_device):
    layer, x = make_layer("plugins", kernel_device).eval(), image(kernel_device)
    assert_close(trace(layer, image(kernel_device), check_trace=False)(x), layer(x))
