"""A fork's own `forward` runs as a whole network if it only connects known layers, and otherwise as written."""

import ast
import random

import pytest
import torch

import fusedops
from fusedops import _compat
from fusedops.networks import repeats, trials, wiring
from fusedops.networks.families.rosinality import plain as rosinality
from fusedops.networks.families.rosinality import plain_styleclip
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.families.stylegan3 import plain as stylegan3
from fusedops.networks.families.stylegan3 import plain_xl
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned
from tests.networks import families, sides
from tests.networks.families import assert_same, draw, latents
from tests.networks.test_variants import WITH_DELTA

pytestmark = pytest.mark.skipif(not repeats.ARE_SUPPORTED, reason="a fork's trial needs torch 2.1")

START = "self.style_dim, self.n_latent = "
LAYER = "x = conv(x, latents[:, index], noise=noise[index])"
RESULT = "return image, latents if return_latents else None"
# Each computes something else than the known version does, and makes a layer's argument between two layers.
CONNECTED = {
    rosinality: {LAYER: "x = conv(x, latents[:, index] * 0.5 + latents[:, 0], noise=noise[index])"},
    stylegan2: {"x, img = block(x, img, latents[": "x, img = block(x, img, 0.5 * latents["},
    stylegan3: {"(x, latents[:, index], **options)": "(x, latents[:, index] - latents[:, 0] / 2, **options)"},
}
each_family = pytest.mark.parametrize("home", CONNECTED, ids=lambda home: home.__name__.split(".")[-2])


def outcome_of(network):
    return learned.outcomes[getattr(network, "synthesis", network)]


def assert_seen_alike(plain, fast, call, calls=sides.CALLS):
    for seed in range(calls):
        z, seen = latents(plain), []
        for network in (fast, plain):
            torch.manual_seed(seed)
            random.seed(seed)
            own = z.clone()
            results = call(network, own)
            seen.append([results, own, torch.rand(2, device=z.device), random.random(), list(network.buffers())])
        torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)


def assert_same_gradients(plain, fast):
    for seed in range(sides.CALLS + 2):  # The last has a tape, if there is no graph.
        z, seen = latents(plain).requires_grad_(), []
        for network in (fast, plain):
            torch.manual_seed(seed)
            leaves = [z, *(p for p in network.parameters() if p.requires_grad)]
            gradients = torch.autograd.grad(draw(network, z, random=True).square().mean(), leaves)
            seen.append([("gradient", gradient) for gradient in gradients])
        sides.assert_seen_alike(*seen, 1e-3)


@each_family
@pytest.mark.usefixtures("with_graphs", "checked")
def test_its_calls_are_replayed(edited, home):
    plain, fast = edited(CONNECTED[home], home)
    assert_seen_alike(plain, fast, lambda network, z: draw(network, z, random=True), calls=6)
    assert outcome_of(fast).is_replayed
    assert outcome_of(fast).method.is_fork
    assert not outcome_of(fast).declined


@each_family
@pytest.mark.usefixtures("with_graphs", "checked")
@pytest.mark.parametrize("is_trained", [False, True])
def test_so_are_its_gradients(edited, home, is_trained):
    plain, fast = (network.requires_grad_(is_trained) for network in edited(CONNECTED[home], home))
    assert_same_gradients(plain, fast)
    assert outcome_of(fast).is_replayed
    assert families.has_backward_graphs()


def test_it_may_end_early_with_its_features(edited):
    plain, fast = edited({LAYER: f"{LAYER}\n            if index == 1:\n                return x, image"})
    assert_seen_alike(plain, fast, lambda network, z: network([z]))
    assert isinstance(outcome_of(fast), Plan)


def test_an_empty_list_of_layers_is_false(edited):
    edits = {START: f"self.extra = nn.ModuleList()\n        {START}", RESULT: "return image, 1 if self.extra else 2"}
    plain, fast = edited(edits)
    assert_seen_alike(plain, fast, lambda network, z: network([z]))
    assert isinstance(outcome_of(fast), Plan)


def test_it_may_move_its_averages(edited):
    plain, fast = edited(CONNECTED[stylegan3], stylegan3)
    assert_seen_alike(plain, fast, lambda network, z: draw(network, z, update_emas=True))
    assert isinstance(outcome_of(fast), Plan)


def with_method(body, heading="def helper(self, x)"):
    return {RESULT: f"return self.helper(image), None\n\n    {heading}:\n        {body}"}


NEXT = "\n            "
# These let most layers share a pass with their neighbours.
COMPUTING = {
    "arithmetic on features": {
        LAYER: f"{LAYER}{NEXT}x = 1 + x * (1 - latents[:, 0, :1, None, None]) if index == 1 else x"
    },
    "torch's functions": {LAYER: f"{LAYER}{NEXT}x = torch.cat([x[:, 8:], torch.add(x, other=x)[:, :8]], 1)"},
    "a comparison": {RESULT: "return image * (image != image.clamp(-1, 1)), None"},
    "features that are used after a look": {LAYER: f"y = x.mean(){NEXT}{LAYER}{NEXT}x = x - y"},
    "an inner function": {
        LAYER: f"def mix(y, k=2):{NEXT}    return y.type_as(latents) / k if index == 2 else y{NEXT}x = mix({LAYER[4:]})"
    },
    "features that are kept and not returned": {
        "x, image, to_rgbs = ": "kept = {}\n        x, image, to_rgbs = ",
        LAYER: f"{LAYER}{NEXT}kept['x{{}}'.format(index)] = x",
    },
    "methods": with_method("return self.twice(x)\n\n    def twice(self, x):\n        return 2 * x"),
}
# In these each layer must finish its own result.
KEEPING = {
    "features used twice": {LAYER: f"conv(x, latents[:, 0], noise=noise[index]){NEXT}{LAYER}"},
    "features that are used after the next layer": {
        LAYER: f"y = x{NEXT}{LAYER}{NEXT}x = x - y.mean() if index == 2 else x"
    },
    "an edit of what toRGB has been given": {
        "image = to_rgbs[index // 2](x, latents[:, index + 1], image)": (
            f"y = x * 2{NEXT}    image = to_rgbs[index // 2](y, latents[:, index + 1], image){NEXT}    y += 1"
        )
    },
}


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("checks", "01")
@pytest.mark.parametrize("name", [*COMPUTING, *KEEPING])
def test_it_may_compute_with_features(edited, monkeypatch, name, checks):
    monkeypatch.setenv("FUSEDOPS_CHECKS", checks)
    plain, fast = edited({**COMPUTING, **KEEPING}[name])
    with torch.inference_mode():
        assert_seen_alike(plain, fast, lambda network, z: network([z]), calls=6)
    assert not outcome_of(fast).declined
    assert (outcome_of(fast).is_replayed, bool(outcome_of(fast).tape)) == (name in COMPUTING, name in KEEPING)


@pytest.mark.usefixtures("with_graphs", "checked")
@pytest.mark.parametrize("name", [*COMPUTING, *list(KEEPING)[:2]])
def test_and_have_their_gradients(edited, name):
    plain, fast = (network.requires_grad_() for network in edited({**COMPUTING, **KEEPING}[name]))
    assert_same_gradients(plain, fast)
    assert isinstance(outcome_of(fast), Plan) == (name in COMPUTING)


def test_it_may_return_all_its_features(edited):
    edits = {"x, image, to_rgbs = ": "kept = []\n        x, image, to_rgbs = ", RESULT: "return image, kept"}
    plain, fast = edited({**edits, LAYER: f"{LAYER}{NEXT}kept.extend([x])"})
    assert_seen_alike(plain, fast, lambda network, z: network([z]))
    assert outcome_of(fast).tape


def as_in_styleclip(network):
    for module in network.modules():
        module.__class__ = getattr(plain_styleclip, type(module).__name__, type(module))
    return network


@pytest.mark.usefixtures("with_graphs", "checked")
def test_layers_that_return_their_styles(edited):
    to_rgb = "image = to_rgbs[index // 2]"
    edits = {LAYER: f"x, seen{LAYER[1:]}", to_rgb: f"image, rgb{to_rgb[5:]}", RESULT: "return image, seen, rgb"}
    plain, fast = edited({**edits, "x, image, to_rgbs = ": "seen = rgb = None\n        x, image, to_rgbs = "})
    plain, fast = as_in_styleclip(plain), fusedops.accelerate(as_in_styleclip(fast))
    assert_seen_alike(plain, fast, lambda network, z: network([z]), calls=6)
    assert outcome_of(fast).is_replayed
    assert not outcome_of(fast).declined
    x = torch.randn(2, 24, 4, 4).to(latents(plain))
    assert_seen_alike(plain, fast, lambda network, z: [network.conv1.conv(x, z), network.conv1(x.transpose(2, 3), z)])
    assert not learned.outcomes[fast.conv1.conv].declined
    assert learned.outcomes[fast.conv1].declined


@pytest.mark.usefixtures("with_graphs", "checked")
def test_an_input_that_is_made_contiguous(edited):
    plain, fast = edited({}, stylegan3)
    for network in (plain, fast):
        network.synthesis.input.__class__ = plain_xl.SynthesisInput
    fusedops.accelerate(fast)
    assert_seen_alike(plain, fast, draw)
    assert not outcome_of(fast).declined
    z = latents(plain)
    assert fast.synthesis.input(z[:, : fast.synthesis.w_dim]).is_contiguous()


@pytest.mark.usefixtures("with_graphs", "checked")
@pytest.mark.parametrize("graphs", "01")
@pytest.mark.parametrize("needs_grad", [False, True])
def test_it_may_return_its_latents_as_encoders_ask(edited, monkeypatch, graphs, needs_grad):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", graphs)
    plain, fast = edited(CONNECTED[rosinality])

    def decode(network, z):
        ws = z.requires_grad_(needs_grad)[:, None].repeat(1, network.n_latent, 1)
        image, returned = network([ws], input_is_latent=True, return_latents=True)
        assert returned is ws
        return [image, torch.autograd.grad(image.square().mean() + returned.mean(), z) if needs_grad else None]

    assert_seen_alike(plain, fast, decode, calls=6)
    assert outcome_of(fast).is_replayed if graphs == "1" else outcome_of(fast).tape


def test_it_returns_the_right_one_of_two_arguments_that_were_once_the_same(edited, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    _, fast = edited({RESULT: "return image, styles[0]"})
    first, second = latents(fast), latents(fast)
    for styles in [[first, first]] * 2 + [[first, first], [first, second]] * 4:
        assert fast(styles, inject_index=2)[1] is first
    assert outcome_of(fast).tape


STATEMENTS = [
    "x = x * 0.5 + 1",
    "x = torch.lerp(x, x.flip(3), 0.25)",
    "x = x - y.mean()",
    "x = x.permute(0, 1, 3, 2)",
    "x = x * (y.shape == x.shape) + 1",
    "y = x",
    "y = image",
    "own = x + 1",
    "own += 1",
    "x = own if own.shape == x.shape else x",
    "image = image + y.mean()",
    "image = image.clamp(-1, 1)",
    "image = image if index % 2 else to_rgbs[index // 2](x, latents[:, 0]) + image",
    "y = to_rgbs[(index + 1) // 2](x, latents[:, 1])",
    "y = self.convs[index](x, latents[:, 0]) if index < len(self.convs) else y",
    "kept.append(x)",
    "kept.append(y.sum())",
    "noise = [own[:, :1] if k == index + 1 and k % 2 == 0 and own.shape == x.shape else None for k in range(9)]",
    "break",
]


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("seed", range(16))
def test_any_such_forward_gives_the_authors_results(edited, seed):
    """Random statements after random layers, with no check to fall back on."""
    choose, to_rgb = random.Random(seed), "image = to_rgbs[index // 2](x, latents[:, index + 1], image)"
    chosen = [f"if index == {choose.randrange(5)}: {statement}" for statement in choose.choices(STATEMENTS, k=6)]
    plain, fast = edited(
        {
            "x, image, to_rgbs = ": "y, own, kept = latents, latents * 2, []\n        x, image, to_rgbs = ",
            to_rgb: NEXT.join([to_rgb, *chosen]),
            RESULT: choose.choice(["return image, None", "return image, kept", "return x, image"]),
        }
    )
    assert_seen_alike(plain, fast, lambda network, z: network([z]))
    assert isinstance(outcome_of(fast), Plan) or "shares its memory" in outcome_of(fast).reason


def test_it_may_tell_a_list_from_a_tuple(edited):
    plain, fast = edited(
        {RESULT: "return image * (2 if type(styles) == list else 3), isinstance(styles, (dict, tuple))"}
    )
    assert_seen_alike(plain, fast, lambda network, z: [network([z]), network((z,))])
    assert isinstance(outcome_of(fast), Plan)


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("where", ["class", "code", "instance", "subclass"])
def test_a_method_that_is_replaced_later(edited, monkeypatch, where):
    plain, fast = edited(COMPUTING["methods"])
    assert_seen_alike(plain, fast, draw)

    def thrice(self, x):
        return 3 * x

    if where == "class":
        type(plain).twice = thrice
    elif where == "code":
        type(plain).twice.__code__ = thrice.__code__
    for network in (plain, fast):
        if where == "instance":
            network.twice = lambda x: 3 * x
        elif where == "subclass":
            network.__class__ = type("Sub", (type(network),), {"twice": thrice})
    assert_seen_alike(plain, fast, draw)


FAILING_TRIALS = {
    "a view of an argument": ({RESULT: "return image, styles[0][:, :2]"}, "shares its memory"),
    "a value": ({RESULT: "return image, 1 if styles[0][0, 0] > 0 else 2"}, "_local_scalar_dense"),
    "a random choice": ({RESULT: "return image * random.randint(1, 9), None"}, "it calls random.randint"),
    "a layer's own option": ({**WITH_DELTA, LAYER: f"{LAYER[:-1]}, delta=0.5)"}, "an option that no known version"),
    "a mask": ({RESULT: "return image[image > 0], None"}, "index"),
    "a dict": ({RESULT: "return {'image': image}"}, "not made of tensors"),
    "a setting that a twin lacks": (
        {START: f"self.gains = {{1: 2}}\n        {START}", RESULT: "return image * getattr(self, 'gains')[1], None"},
        "does more with its layers",
    ),
    "a method that does more": (with_method("self.latest = x\n        return 2 * x"), "has a property"),
    "a method that chooses": (with_method("return x * random.randint(1, 9)"), "it calls random.randint"),
    "a decorated method": (with_method("return 2 * x", "@torch.no_grad()\n    def helper(self, x)"), "has a property"),
    "a static method": (with_method("return 2 * x", "@staticmethod\n    def helper(x)"), "has a property"),
    "a dict of layers": (
        {
            START: f"self.extra = nn.ModuleDict(dict(norm=PixelNorm()))\n        {START}",
            RESULT: "return image, [len(key) for key in self.extra]",
        },
        "another collection",
    ),
    "a network within": (
        {
            START: f"self.inner = n_mlp and Generator(widths, style_dim, 0)\n        {START}",
            RESULT: "return self.inner(styles) if self.inner else (image, None)",
        },
        "a network of its own",
    ),
}


@pytest.mark.parametrize("checks", "01")
@pytest.mark.parametrize("name", FAILING_TRIALS)
def test_one_that_does_more_runs_as_written(edited, monkeypatch, name, checks):
    monkeypatch.setenv("FUSEDOPS_CHECKS", checks)
    edits, reason = FAILING_TRIALS[name]
    plain, fast = edited(edits)
    assert_seen_alike(plain, fast, lambda network, z: network([z]))
    assert reason in outcome_of(fast).reason


def test_one_that_moves_an_average_unasked(edited):
    plain, fast = edited({"latents[:, index], **options)": 'latents[:, index], "const", False, True)'}, stylegan3)
    assert_seen_alike(plain, fast, draw)
    assert "it changes one of its tensors" in outcome_of(fast).reason


def test_two_results_with_a_gradient(edited):
    plain, fast = edited({RESULT: "return image, x"})
    assert_seen_alike(plain, fast, lambda network, z: network([z.requires_grad_()]))
    assert "several results" in outcome_of(fast).reason


def test_a_program_that_forbids_waiting_for_the_gpu(edited, monkeypatch):
    plain, fast = edited(CONNECTED[rosinality])
    monkeypatch.setattr(_compat, "may_synchronize", lambda: False)
    assert_seen_alike(plain, fast, draw)
    assert "would have had to wait" in outcome_of(fast).reason


def test_a_new_number_must_repeat_before_its_trial(edited):
    plain, fast = edited(CONNECTED[rosinality])
    z, is_whole = latents(plain), []
    for psi in [0.9, 0.8, 0.7, *[0.6] * 8]:
        assert_same(draw(fast, z, psi=psi), draw(plain, z, psi=psi))
        is_whole.append(isinstance(outcome_of(fast), Plan))
    assert is_whole == [True, *[False] * 9, True]


def test_explain_names_the_line_that_does_more(edited, capsys, tmp_path):
    plain, fast = edited({RESULT: f"self.latest = image\n        {RESULT}"})
    assert_seen_alike(plain, fast, lambda network, z: [network([z]), network.latest])
    fusedops.explain(fast)
    line = [text.strip() for text in (tmp_path / "fork.py").read_text().splitlines()].index("self.latest = image") + 1
    assert f"its line {line} does more than connect its layers" in capsys.readouterr().out


@pytest.mark.parametrize(
    "statement",
    [
        "x += 1",
        "y = x; y += 1",
        "for y in x: y *= 2",
        "x[0] = 1",
        "x.append(1)",
        "y = x; y.append(1)",
        "x.mul_(2)",
        "x[0].normal_()",
        "x = x.data",
        "x = x.requires_grad",
        "x = x.pop()",
        "self.count = 1",
        "self.sizes.append(1)",
        "x = self._hidden",
        "x = getattr(self, 'hidden', None)",
        "x = getattr(x, 'grad')",
        "x = x * SCALE",
        "x = x * config.scale",
        "x = helper(x)",
        "x = len(x)",
        "x = torch.randn(3)",
        "x = torch.cat([x, torch.rand_like(x)])",
        "x = isinstance(x, int)",
        "x = isinstance(x, type(z))",
        "x = type(x) == type(z)",
        "x = type(x)(3)",
        "x = torch.add(x, 1, out=z)",
        "x = F.dropout(x)",
        "y = [x]; y[0][0] = 1",
        "y = [x]; y[0] += 1",
        "y = x.float(); y[0] = 1",
        "x = x is z",
        "self = x",
        "def f(self): self.mul_(2)",
        "def f(y=[]): pass",
        "def f(): print(x)",
        "y = [SCALE for SCALE in x]; x = x * SCALE",
        "print(x)",
        "global count",
        "del x[0]",
        "x = lambda: 1",
        "with torch.no_grad(): pass",
        "while x: pass",
    ],
)
def test_syntax_that_may_do_more(statement):
    (definition,) = ast.parse(f"def forward(self, x):\n    z = x\n    {statement}\n    return z").body
    assert wiring.first_odd_line(definition, {"len"}) == 3


@pytest.mark.parametrize(
    "statements",
    [
        "y = [i for i in range(2)]; i = 1; i += 2",
        "y = []; y.append(x)",
        "y = {}; y['x'] = x",
        "y = 2 * x - 1; y += 2",
        "i, y = 0, x.float(); i += self.step",
    ],
)
def test_it_may_change_its_own_numbers_and_lists(statements):
    (definition,) = ast.parse(f"def forward(self, x=-1):\n    {statements}\n    return y").body
    assert wiring.first_odd_line(definition, ()) is None


@pytest.mark.parametrize("parameters", ["self, x=[]", "self, x=SCALE", "self, *, x", "network, x"])
def test_parameters_that_may_hold_state(parameters):
    assert wiring.first_odd_line(ast.parse(f"def forward({parameters}): return x").body[0], ()) == 1


def test_a_trial_does_not_undo_another_threads_step(edited, monkeypatch):
    """As when a server draws from a generator that is being trained."""
    plain, fast = edited(CONNECTED[rosinality])
    attempt, z = trials._try, latents(plain)

    def with_a_step(*given):
        monkeypatch.setattr(trials, "_try", attempt)
        for network in (plain, fast):
            network.conv1.activate.bias.add_(1)
        return attempt(*given)

    monkeypatch.setattr(trials, "_try", with_a_step)
    image = draw(fast, z)
    assert trials._try is attempt
    assert torch.equal(fast.conv1.activate.bias, plain.conv1.activate.bias)
    torch.testing.assert_close(image, draw(plain, z), rtol=1e-3, atol=1e-3)
