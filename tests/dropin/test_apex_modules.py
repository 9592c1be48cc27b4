from tests import repositories
from tests.helpers import RUN, output_of

NAMES = ("amp_C", "apex_C", "fused_layer_norm_cuda", "fused_adam_cuda", "syncbn")
PROBE = f"import importlib.util as u; print(*[name for name in {NAMES} if u.find_spec(name)])"


def test_only_what_we_implement_exists_and_only_when_active():
    assert output_of("-c", PROBE) == ""
    assert output_of(*RUN, "-c", PROBE) == "amp_C apex_C fused_layer_norm_cuda"


def test_a_real_build_wins(tmp_path):
    repositories.write(tmp_path, {"apex_C.py": "REAL = True"})
    assert output_of(*RUN, "-c", "import apex_C; print(apex_C.REAL)", cwd=tmp_path) == "True"
