"""Libraries that change course when `apex` imports give the same results with our stand-in as without it."""

import importlib.util
import textwrap

import pytest
import torch

from tests.helpers import RUN, output_of

START = """
import sys, torch
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
device, results = "cuda" if torch.cuda.is_available() else "cpu", []

def record(model, y):
    (y.float() * torch.randn(y.shape).to(y.device)).sum().backward()
    results.extend([y.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])])
"""
END = """
assert ("apex" in sys.modules) == (sys.argv[1] == "ours"), "the library did not ask for apex"
torch.save([result.detach().cpu() for result in results], sys.argv[1])
"""
PROGRAMS = {
    "transformers": """
        import importlib.util, transformers
        assert transformers.utils.is_apex_available() == bool(importlib.util.find_spec("apex"))
        if transformers.utils.is_apex_available():
            from apex import amp
        config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        config.decoder_start_token_id = 0
        model, words = transformers.T5ForConditionalGeneration(config).eval().to(device), torch.randint(50, (2, 7))
        record(model, model(input_ids=words.to(device), labels=words.to(device)).logits)
    """,
    "timm": """
        import timm
        timm.layers.set_fast_norm()
        for norm in (timm.layers.LayerNorm2d, timm.layers.RmsNorm2d):
            model = timm.models.ConvNeXt(depths=[1] * 4, dims=[8] * 4, norm_layer=norm, conv_mlp=True).to(device)
            record(model, model(torch.randn(2, 3, 32, 32).to(device)))
    """,
    "fairseq": """
        from fairseq import modules, utils
        from fairseq.optim import adam, fused_adam
        assert fused_adam.get_fused_adam_class() is None
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), modules.LayerNorm(8)).to(device)
        record(model, model(torch.randn(4, 8).to(device)))
        results.append(utils.clip_grad_norm_(model.parameters(), 0.5))
        options = dict(lr=[0.1], adam_betas="(0.9, 0.99)", adam_eps=1e-2, weight_decay=0.1, fp16_adam_stats=False)
        adam.FairseqAdam(__import__("omegaconf").OmegaConf.create(options), list(model.parameters())).step()
        results.extend(model.parameters())
    """,
    "megatron": """
        from megatron.core import optimizer
        from megatron.core.transformer import TransformerConfig, transformer_block
        for persist in (False, True):
            config = TransformerConfig(num_layers=1, hidden_size=1024, num_attention_heads=4)
            config.persist_layer_norm = persist and "apex" in sys.modules
            model = transformer_block.LayerNormImpl(config=config, hidden_size=1024, eps=1e-5).to(device)
            record(model, model(torch.randn(3, 2, 1024).to(device).requires_grad_()))
            optimizer.Adam(model.parameters(), lr=0.1, weight_decay=0.1).step()
            results.extend(model.parameters())
    """,
}


@pytest.mark.heavy
@pytest.mark.parametrize("library", PROGRAMS)
def test_the_results_stay_the_same(library, tmp_path):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    (tmp_path / "program.py").write_text(START + textwrap.dedent(PROGRAMS[library]) + END)
    output_of(*RUN, "program.py", "without", cwd=tmp_path, FUSEDOPS_NO_REPAIRS="apex")
    output_of(*RUN, "program.py", "ours", cwd=tmp_path)
    for got, want in zip(torch.load(tmp_path / "ours"), torch.load(tmp_path / "without")):
        assert got.dtype is want.dtype
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()


GPT = """
import torch, fused_weight_gradient_mlp_cuda as weight_gradients, scaled_upper_triang_masked_softmax_cuda as softmax
if not torch.cuda.is_available():  # Megatron asks for the current GPU and its random numbers by name.
    import contextlib, types
    from megatron.core import tensor_parallel
    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

device, calls = torch.cuda.current_device(), []
for module, name in ((weight_gradients, "wgrad_gemm_accum_fp32"), (softmax, "forward"), (softmax, "backward")):
    setattr(module, name, lambda *given, name=name, real=getattr(module, name): calls.append(name) or real(*given))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
if device != "cpu":
    tensor_parallel.model_parallel_cuda_manual_seed(0)

def losses(fused):
    torch.manual_seed(0)
    options = dict(masked_softmax_fusion=fused, gradient_accumulation_fusion=fused, use_cpu_initialization=True)
    options.update(bf16=True, params_dtype=torch.bfloat16, hidden_dropout=0.0, attention_dropout=0.0)
    config = TransformerConfig(num_layers=2, hidden_size=64, num_attention_heads=4, **options)
    model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), 128, 32).to(device, torch.bfloat16)
    words, places = torch.randint(128, (2, 33)).to(device), torch.arange(32).expand(2, 32).to(device)
    future = torch.ones(1, 1, 32, 32, dtype=torch.bool, device=device).triu(1)
    for _ in range(5):
        for p in model.parameters():
            p.grad, p.main_grad = None, torch.zeros_like(p, dtype=torch.float32)
        for _ in range(2):
            loss = -model(words[:, :-1], places, future).float().log_softmax(2).gather(2, words[:, 1:, None]).mean()
            loss.backward()
        for p in model.parameters():
            p.data -= 0.2 * (p.main_grad + (0 if p.grad is None else p.grad))
        yield loss.item()

want = list(losses(False))
assert not calls
got = list(losses(True))
assert len(set(calls)) == 3, calls
assert want[-1] < want[0] - 0.5 and max(abs(a - b) for a, b in zip(got, want)) < 0.02, (got, want)
print("agree", got, want)
"""


@pytest.mark.heavy
def test_megatrons_gpt_trains_with_fused_softmax_and_gradient_accumulation(tmp_path):
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron")
    assert "agree" in output_of(*RUN, "-c", GPT, cwd=tmp_path)
