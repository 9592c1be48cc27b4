"""A fork's layer is fused while it does what a known one does, and never after a change of the maths."""

import ast
import copy
import itertools
from pathlib import Path

import pytest
import torch

from fusedops.networks import catalogue, definitions, families, normal_forms, variants
from fusedops.networks.digests import digest
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned
from tests.networks.families import assert_same, draw, latents, layers

CONVOLUTION = "def forward(self, input: Tensor, style: Tensor) -> Tensor:"
LAYER = "def forward(self, input: Tensor, style: Tensor, noise: Tensor | None = None) -> Tensor:"
WEIGHTS = "weights = ops.modulated(self.weight * self.scale, self.modulation(style), self.demodulate)"
NOISE = "def forward(self, image: Tensor, noise: Tensor | None = None) -> Tensor:"
WHOLE_LAYER = "y: Tensor = self.activate(self.noise(self.conv(input, style), noise))"
WITH_DELTA = {
    CONVOLUTION: "def forward(self, input, style, delta=None):",
    WEIGHTS: """weight = self.weight
        if delta is not None:
            weight = weight + delta
        weights = ops.modulated(weight * self.scale, self.modulation(style), self.demodulate)""",
    LAYER: "def forward(self, input, style, noise=None, delta=None):",
    "self.noise(self.conv(input, style), noise)": "self.noise(self.conv(input, style, delta), noise)",
}
WITH_FLAG = {
    "self.weight = nn.Parameter(torch.zeros(1))": "self.weight, self.mute = nn.Parameter(torch.zeros(1)), False",
    NOISE: f"{NOISE}\n        if self.mute:\n            return image",
}
WITH_STYLES = {
    'self, x: Tensor, w: Tensor, noise_mode: str = "random"': 'self, x, w, given=None, noise_mode: str = "random"',
    "styles, noise = self.affine(w), None": "styles, noise = self.affine(w) if given is None else given[0], None",
}
WITH_CASTS = {
    WEIGHTS: "weights = ops.modulated(self.weight.type(input.dtype) * self.scale, self.modulation(style.float()), "
    "self.demodulate).type_as(input)"
}
HARMLESS = {
    "casts": WITH_CASTS,
    "an option": WITH_DELTA,
    "an option by keyword": {**WITH_DELTA, "style, delta), noise)": "style, delta=delta), noise)"},
    "a flag": WITH_FLAG,
    "an optional layer": {
        WHOLE_LAYER: """y = self.conv(input, style)
        if self.activate:
            y = self.activate(self.noise(y, noise))"""
    },
    "an assertion": {WEIGHTS: f"assert input.ndim == 4 and input.shape[0] == style.shape[0]\n        {WEIGHTS}"},
    "another name": {
        "def forward(self, input: Tensor) -> Tensor:\n        return fused_leaky_relu(input,": (
            "def forward(self, x):\n        pass\n        return fused_leaky_relu(x,"
        )
    },
    "a turned branch": {"self.blur(y) if self.upsample else y": "self.blur(y) if not not self.upsample else y"},
}


def is_fused(module):
    outcome = learned.outcomes.get(module)
    return isinstance(outcome, Plan) and not outcome.declined


def assert_same_images(plain, fast, **options):
    for seed in range(3):
        z, images = latents(plain), []
        for network in (fast, plain):
            torch.manual_seed(seed)
            images.append(draw(network, z, random=True, **options))
        assert_same(*images)


@pytest.mark.parametrize("edit", HARMLESS)
def test_an_edit_that_changes_nothing(edited, edit):
    plain, fast = edited(HARMLESS[edit])
    assert_same_images(plain, fast)
    assert is_fused(fast)


@pytest.mark.parametrize("by_name", [False, True])
def test_an_option_that_is_used(edited, kernel_device, by_name):
    pair = [network.conv1 for network in edited(WITH_DELTA)]
    x, style = torch.randn(2, 24, 4, 4).to(kernel_device), torch.randn(2, 16).to(kernel_device)
    noise = torch.randn_like(x[:, :1].contiguous())
    for delta in (None, 0.5, None, torch.randn_like(pair[0].conv.weight), 0, False):
        given, named = ((), {"delta": delta}) if by_name else ((delta,), {})
        want, got = (layer(x, style, noise, *given, **named) for layer in pair)
        assert_same(got, want)
        assert is_fused(pair[1]) == (delta is None)
    assert "it is given `delta`" in learned.outcomes[pair[1]].reason


def test_a_cast_that_changes_something(edited, kernel_device):
    pair = [network.conv1.conv for network in edited(WITH_CASTS)]
    x, style = torch.randn(2, 24, 4, 4).to(kernel_device), torch.randn(2, 16).to(kernel_device)
    for dtype in (torch.float32, torch.float64, torch.int64):
        want, got = (layer(x, style.to(dtype)) for layer in pair)
        assert_same(got, want)
        assert is_fused(pair[1]) == (dtype is torch.float32)


@pytest.mark.parametrize(
    ("cast", "is_ignored"),
    [
        ("x.float()", True),
        ("x.to(dtype=y.dtype).type(torch.float32).type_as(self.weight)", True),
        ("x.half()", False),
        ("x.to(torch.float16)", False),
        ("x.to(y.device)", False),
        ("x.to(y.dtype, copy=True)", False),
        ("x.type((y > 0).dtype)", False),
        ("x.type_as(self.mask)", False),
        ("x.to(self.dtype)", False),
        ("x.to(other.dtype)", False),
        ("(self.child.float(), x)[1]", False),
    ],
)
def test_which_casts_do_nothing_in_float32(cast, is_ignored):
    definition = ast.parse(f"def forward(self, x, y): return f({cast})").body[0]
    assert (normal_forms.of(definition, {}, {}, is_float32=True).digest == form("return f(x)")) == is_ignored


def test_an_option_that_a_network_passes_on(edited):
    plain, fast = edited(WITH_STYLES, stylegan2)
    assert_same_images(plain, fast)
    assert is_fused(fast.synthesis)
    assert_same_images(plain, fast, given=None)
    with pytest.raises(TypeError, match="not subscriptable"):
        draw(fast, latents(fast), given=1)


def test_a_block_with_an_option_and_a_flag_of_its_own(edited):
    edits = {
        "update_emas: bool = False,\n        **options": "update_emas=False, gain=None, **options",
        "self.num_conv, self.num_torgb = ": "self.square = True\n        self.num_conv, self.num_torgb = ",
        "        return y, img": """        if self.square:
            assert y.shape[2] == y.shape[3] and y.dtype in (torch.float16, torch.float32)
        return y if gain is None else y * gain, img""",
    }
    plain, fast = edited(edits, stylegan2)
    assert_same_images(plain, fast)
    assert is_fused(fast.synthesis)
    assert_same_images(plain, fast, gain=0.5)
    assert "it is given `gain`" in learned.outcomes[fast.synthesis].reason


def test_an_optional_layer_with_the_name_of_a_parameter(edited):
    body = """y = self.conv(input, style)
        if self.noise:
            y = self.noise(y, noise)
        y = self.activate(y)"""
    plain, fast = edited({WHOLE_LAYER: body})
    assert_same_images(plain, fast)
    assert is_fused(fast)
    for network in (plain, fast):
        network.conv1.noise = None
    assert_same_images(plain, fast)


def test_a_flag_that_is_set_later(edited):
    plain, fast = edited(WITH_FLAG)
    for mute in (False, True, torch.ones(()), 0):
        for network in (plain, fast):
            layers(network)[1].noise.mute = mute
        assert_same_images(plain, fast)
        assert is_fused(fast) == (not mute)


@pytest.mark.parametrize(
    "edits",
    [
        {**WITH_DELTA, "noise=None, delta=None": "noise=None, delta=0.5"},
        {
            LAYER: "def forward(self, input, style, noise=None, level=1):",
            WHOLE_LAYER: ("y = self.activate(self.noise(self.conv(input, style), noise), level)"),
            "def forward(self, input: Tensor) -> Tensor:\n        return fused_leaky_relu(input,": (
                "def forward(self, input, level=0):\n        if level:\n            return input\n"
                "        return fused_leaky_relu(input,"
            ),
        },
        {NOISE: "def forward(self, image, mute=None, noise=None):\n        if mute is not None: return image"},
    ],
    ids=["another default", "another default of a layer with no step", "an option in a known one's place"],
)
def test_an_argument_that_changes_what_a_child_does(edited, edits):
    plain, fast = edited(edits)
    z = latents(plain)
    assert_same(draw(fast, z), draw(plain, z))
    assert "an argument that changes what that does" in learned.outcomes[fast].reason


def test_an_option_that_a_known_network_fills_by_position(edited):
    old = "def forward(self, input: Tensor, style: Tensor, skip: Tensor | None = None) -> Tensor:"
    plain, fast = edited({old: "def forward(self, input, style, earlier=None, skip=None):"})
    assert_same_images(plain, fast)


def test_an_option_for_a_child_with_no_spellings():
    definition = ast.parse("def forward(self, x, k=1): return self.child(x, k)").body[0]
    (variant,) = variants.readings(definition, ())
    assert "gives `child` an argument" in variant.obstacle({}, {"child": None})


def test_an_option_that_the_child_lacks_is_the_authors_error(edited):
    edits = {LAYER: "def forward(self, input, style, noise=None, k=1):", "style), noise))": "style), noise), k)"}
    for network in edited(edits):
        with pytest.raises(TypeError):
            draw(network, latents(network))


@pytest.mark.usefixtures("checked")
def test_an_assertion_that_fails_still_does(edited):
    for network in edited({WEIGHTS: f"assert input.shape[0] == 1\n        {WEIGHTS}"}):
        for _ in range(3):
            with pytest.raises(AssertionError):
                draw(network, latents(network))


def changes_of(node):
    """Small edits of one node, each as the field and its new value."""
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.BoolOp)):
        others = {ast.BinOp: (ast.Add, ast.Mult), ast.UnaryOp: (ast.USub, ast.UAdd), ast.BoolOp: (ast.And, ast.Or)}
        yield "op", next(kind() for kind in others[type(node)] if not isinstance(node.op, kind))
    if isinstance(node, ast.Compare):
        yield "ops", [ast.IsNot() if isinstance(node.ops[0], ast.Is) else ast.Is()]
    if isinstance(node, ast.Attribute):
        yield "attr", f"{node.attr}_"
    if isinstance(node, ast.Name):
        yield "id", "self" if node.id != "self" else "other"
    if isinstance(node, ast.Call):
        yield from [("args", node.args[::-1])] * (len(node.args) > 1)
        yield from [("keywords", node.keywords[:-1])] * bool(node.keywords)
    if isinstance(node, (ast.If, ast.IfExp)):
        yield "test", ast.UnaryOp(ast.Not(), node.test)
    if normal_forms.is_constant(node):
        value = ast.literal_eval(node)
        yield node._fields[0], value + 1e-9 if isinstance(value, (int, float)) else "other"


def mutants(definition):
    def nodes(tree):
        annotations = {id(node.annotation) for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)}
        statements = tree.body[bool(ast.get_docstring(tree)) :]
        found = itertools.chain.from_iterable(map(ast.walk, [*tree.args.defaults, *statements]))
        return [node for node in found if id(node) not in annotations]

    for index, node in enumerate(nodes(definition)):
        for field, value in changes_of(node):
            mutant = copy.deepcopy(definition)
            setattr(nodes(mutant)[index], field, value)
            yield mutant


@pytest.mark.parametrize("row", catalogue.load().with_spellings, ids=lambda row: row.label)
def test_no_mutant_of_a_plain_layer_is_known(row):
    files = (Path(families.__file__).parent / row.label.split(".")[0]).glob("plain*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    definition = next(node for node in nodes if isinstance(node, ast.FunctionDef) and digest(node) in row.versions)
    assert definitions.look_up(row.name, definition)[0] is row
    found = [(mutant, definitions.look_up(row.name, mutant)[0]) for mutant in mutants(definition)]
    assert len(found) > 5
    assert [ast.dump(mutant) for mutant, method in found if method] == []


def form(body):
    return normal_forms.of(ast.parse(f"def forward(self, x, y):\n    {body}").body[0], {}, {}).digest


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("return f(g(x)).view(1)", "t = g(x); t = f(t); return t.reshape(1)", True),
        ("misc.assert_shape(x, [int(y)]); return x[:, 0]", "n = y // 2; return x[:, 0]", True),
        ("if y: return x\n    return -x", "if not y: return -x\n    else: return x", True),
        ("t = x * y; x.add_(1); return t", "x.add_(1); return x * y", False),
        ("a = f(); b = g(); return a + b", "b = g(); a = f(); return a + b", False),
        ("return x if y else f()", "t = f(); return x if y else t", False),
        ("return y and f()", "t = f(); return y and t", False),
        ("if y is None: f()\n    return x", "if y is not None: f()\n    return x", False),
        ("f(x)", "return f(x)", False),
        ("return f'{x}'", "return f'{y}'", False),
        ("with c: f()\n    return g()", "with c: f(); return g()", False),
        ("assert x.isfinite().all(); return x", "return x", None),
        ("misc.assert_shape(x.mul_(2), [1]); return x", "return x", False),
        ("assert len(x) == len(y); return x", "return x", True),
        ("x = x * x; " * 60 + "return x", "return x", None),
        ("assert x[0] > 0; return x", "return x", None),
        ("self.last = x; return x", "return x", None),
        ("class A:\n        def f(self): pass\n    return x", "return x", True),
        (
            "class A:\n        def f(self): pass\n    return A",
            "class A:\n        def g(self): pass\n    return A",
            False,
        ),
        ("class A:\n        x.mul_(2)\n    return x", "return x", None),
        ("class A:\n        def f(self, y=x.mul_(2)): pass\n    return x", "return x", None),
        ("return f(**x, **y)", "return f(**y)", None),
        ("x += 1; return x", "return x + 1", None),
        ("return [f(t) for t in x]", "return x", None),
        ("\n    ".join([*(f"if x.a{n}: f()" for n in range(14)), "return x"]), "return x", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_normal_form_keeps(one, other, same):
    if same is None:
        with pytest.raises(normal_forms.Unsupported):
            form(one)
    else:
        assert (form(one) == form(other)) == same


def test_a_method_with_other_kinds_of_parameters_has_no_normal_form():
    with pytest.raises(normal_forms.Unsupported):
        normal_forms.of(ast.parse("def forward(self, x, *others): return x").body[0], {}, {})
