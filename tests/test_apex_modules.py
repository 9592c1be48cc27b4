from tests import repositories
from tests.helpers import output_of

RUN = ("-m", "fusedops", "run")
NAMES = ("amp_C", "apex_C", "fused_layer_norm_cuda", "fused_adam_cuda", "syncbn")
PROBE = f"import importlib.util as u; print(*[name for name in {NAMES} if u.find_spec(name)])"


def test_only_what_we_implement_exists_and_only_when_active():
    assert output_of("-c", PROBE) == ""
    assert output_of(*RUN, "-c", PROBE) == "amp_C apex_C fused_layer_norm_cuda"


def test_a_real_build_wins_and_old_apex_and_deepspeed_are_answered(tmp_path):
    files = {
        "apex_C.py": "REAL = True",
        "apex/__init__.py": "import torch, amp_C\nfrom torch._six import container_abcs, string_classes",
        "deepspeed/ops/adam/fused_adam.py": "class FusedAdamBuilder:\n    _loaded_ops = {}",
        "go.py": """
            import apex, apex_C
            from deepspeed.ops.adam.fused_adam import FusedAdamBuilder
            answer = FusedAdamBuilder._loaded_ops["fused_adam"]
            print(apex_C.REAL, answer.multi_tensor_adam is apex.amp_C.multi_tensor_adam)
        """,
    }
    assert output_of(*RUN, "go.py", cwd=repositories.write(tmp_path, files)).endswith("True True")
