import hashlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from fusedops import cli, prebuilt
from fusedops.dropin import PREBUILT_NAMES, loaders, repairs, sources
from tests import repositories
from tests.helpers import RUN, output_of, python

USE_BOTH = """
import multiprocessing, sys

def use(results=None):
    import torch
    from op import fused
    from torch_utils import custom_ops

    x, none = torch.tensor([[-1.0, 2.0]]), torch.empty(0)
    plugin = custom_ops.get_plugin(
        module_name="bias_act_plugin", sources=["bias_act.cpp", "bias_act.cu"], source_dir="torch_utils/ops"
    )
    assert plugin is __import__("bias_act_plugin") and not torch.cuda.is_initialized()
    first = fused.fused_bias_act(x, none, none, 3, 0, 0.5, 2)
    print(first.tolist(), plugin.bias_act(x, none, none, none, none, 0, 1, 2, 0, 3, -1).abs().tolist(), flush=True)

if __name__ == "__main__":
    if "activate" in sys.argv:
        import torch.utils.cpp_extension, fusedops
        fusedops.activate()
        fusedops.activate()
    use()
    worker = multiprocessing.get_context("spawn").Process(target=use)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("command", [(*RUN, "train.py"), (*RUN, "-m", "train"), ("train.py", "activate")], ids=" ".join)
def test_served_in_the_process_and_its_workers_with_no_compiler(tmp_path, command):
    checkout = repositories.make(tmp_path / "my répo", {"train.py": USE_BOTH})
    cache = tmp_path / "cache"
    output = output_of(*command, cwd=checkout, PATH="", TORCH_EXTENSIONS_DIR=cache)
    assert [line for line in output.splitlines() if line.startswith("[")] == ["[[-1.0, 4.0]] [[0.0, 6.0]]"] * 2
    assert not cache.exists()


def test_importing_and_activating_load_no_torch():
    script = "import sys, fusedops; fusedops.activate(); print('torch' in sys.modules, 'fusedops._C' in sys.modules)"
    assert output_of("-c", script) == "False False"


def test_arguments_and_exit_code_pass_through(tmp_path):
    repositories.write(tmp_path, {"a b.py": "import sys; print(sys.argv[1:]); sys.exit(7)"})
    result = python(*RUN, "a b.py", "--help", "$HOME;", "--", "", cwd=tmp_path)
    assert (result.returncode, result.stdout.strip()) == (7, "['--help', '$HOME;', '--', '']")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_signals_pass_through():
    assert python(*RUN, "-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


def test_an_existing_sitecustomize_still_runs(tmp_path):
    repositories.write(tmp_path, {"sitecustomize.py": "MINE = 42"})
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    script = "import sitecustomize, sys; print(sitecustomize.MINE, 'fusedops.dropin' in sys.modules)"
    assert output_of(*RUN, "-c", script, PYTHONPATH=path) == "42 True"


def test_a_missing_script_is_explained():
    result = python(*RUN, "trian.py")
    assert result.returncode == 127
    assert "'trian.py' is neither a file" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        b"int a=1;",
        b"\xef\xbb\xbfint a = 1;\r\n",
        b"/* two\nlines */ int a = 1; // caf\xe9\n",
        b"// old Mac\rint \\\r a = 1;\r",
        b"// /* not opened\nint \\\r\n\ta = 1;",
    ],
)
def test_the_digest_ignores_only_presentation(text):
    assert sources.digest(text) == hashlib.sha256(b"inta=1;").hexdigest()[:16]
    assert sources.digest(text.replace(b"1", b"2")) != sources.digest(text)


@pytest.fixture
def load(tmp_path, monkeypatch, known_sources):
    """torch's loader, patched, in a made-up checkout. The real build is replaced by the word "compiled"."""
    monkeypatch.setattr(repairs, "start", lambda known: None)
    monkeypatch.setitem(sys.modules, "bias_act_plugin", None)
    monkeypatch.chdir(repositories.make(tmp_path) / "torch_utils" / "ops")
    module = ModuleType("cpp_extension")
    module.load = lambda *args, **kwargs: "compiled"
    loaders.patch_torch_loader(module)
    return module.load


BIAS_ACT = ("bias_act_plugin", ["bias_act.cpp", "bias_act.cu"])


@pytest.mark.parametrize("name", ["bias_act.cu", "bias_act.h"])
def test_a_modified_file_is_named_and_compiled_until_trusted(load, monkeypatch, name):
    assert load(*BIAS_ACT).__name__ == "bias_act_plugin"
    with open(name, "a") as file:
        file.write("int more;")
    with pytest.warns(RuntimeWarning, match=f"{name} differs.*FUSEDOPS_TRUST=bias_act_plugin"):
        assert load(*BIAS_ACT) == "compiled"
    monkeypatch.setenv("FUSEDOPS_TRUST", "fused,bias_act_plugin")
    assert load(*BIAS_ACT).__name__ == "bias_act_plugin"


def test_an_added_source_is_a_modification(load):
    with pytest.warns(RuntimeWarning, match=r"extra\.cu is not one of its files"):
        assert load(BIAS_ACT[0], [*BIAS_ACT[1], "extra.cu"]) == "compiled"


@pytest.mark.filterwarnings("error")
def test_unknown_extensions_build_as_before(load):
    assert load("nvdiffrast", ["rasterize.cu"]) == "compiled"
    assert load(name="fused", sources="someone_elses.cpp") == "compiled"


def test_another_provider_serves_the_drop_in_and_scan(load, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(prebuilt, "_providers", list(prebuilt._providers))
    prebuilt.register(lambda request: prebuilt.Offer(lambda: ModuleType(f"other {request.name}")))
    assert load("nvdiffrast", ["rasterize.cu"]).__name__ == "other nvdiffrast"
    assert load(*BIAS_ACT).__name__ == "bias_act_plugin"  # Ours come first.
    (tmp_path / "render.py").write_text("get_plugin('nvdiffrast', ['rasterize.cu'])")
    assert cli.main(["scan", str(tmp_path)]) == 0
    assert "served nvdiffrast" in " ".join(capsys.readouterr().out.replace("not served", "").split())


def test_windows_is_answered_before_the_search_for_cl_exe(tmp_path):
    loader = """
        import os, register
        _cached_plugins = {}
        def get_plugin(module_name, sources, **build_kwargs):
            if os.system("where cl.exe") != 0:
                raise RuntimeError("no MSVC")
    """
    script = """
        import os, torch, fusedops.dropin.nvidia
        from torch_utils import custom_ops
        os.system = lambda command: print(command) or 1
        paths = [os.path.abspath("torch_utils/ops/upfirdn2d" + suffix) for suffix in (".cpp", ".cu")]
        print(custom_ops.get_plugin("upfirdn2d_plugin", sources=paths).__name__)
        custom_ops.get_plugin("another_plugin", sources=["another.cpp"])
    """
    result = python(
        *RUN, "go.py", cwd=repositories.make(tmp_path, {"torch_utils/custom_ops.py": loader, "go.py": script})
    )
    assert result.stdout.splitlines() == ["upfirdn2d_plugin", "where cl.exe"]
    assert "no MSVC" in result.stderr


def test_eight_workers_at_once_write_nothing_and_ignore_a_stale_lock(tmp_path):
    script = USE_BOTH.split("if __name__")[0] + "use()"
    checkout = repositories.make(tmp_path / "repo", {"go.py": script})
    home = repositories.write(tmp_path / "home", {"cache/fused/lock": "", "cache/bias_act_plugin/lock": ""})
    before = sorted(tmp_path.rglob("*"))
    variables = {"HOME": home, "TORCH_EXTENSIONS_DIR": home / "cache", "PYTHONDONTWRITEBYTECODE": 1}
    home.chmod(0o555)
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: output_of(*RUN, "go.py", cwd=checkout, **variables), range(8)))
    home.chmod(0o755)
    assert all(output.endswith("[[0.0, 6.0]]") for output in outputs)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.skipif(sys.platform == "win32", reason="the launcher is a shell script")
def test_a_launcher_on_the_path_passes_activation_to_its_children(tmp_path):
    launcher = repositories.write(tmp_path, {"launch": '#!/bin/sh\nexec "$@"\n'}) / "launch"
    launcher.chmod(0o755)
    script = "import sys; print('fusedops.dropin' in sys.modules)"
    assert output_of(*RUN, "launch", sys.executable, "-c", script, PATH=tmp_path) == "True"


def test_extensions_that_are_imported_exist_only_for_their_package(tmp_path):
    script = """
        import importlib.util, register
        assert importlib.util.find_spec("bias_act_cuda") is None
        import vendor.ops.fused_act as basicsr, vendor.third_party.bias_act as imaginaire, vendor.third_party.upfirdn2d
        print(basicsr.fused_act_ext.fused_bias_act.__module__, imaginaire.bias_act_cuda.bias_act_cuda.__module__)
        print(vendor.third_party.upfirdn2d.upfirdn2d_cuda.REAL)
    """
    files = {
        "vendor/ops/fused_act/__init__.py": "from . import fused_act_ext",
        "vendor/third_party/bias_act/__init__.py": "import bias_act_cuda",
        "vendor/third_party/upfirdn2d/__init__.py": "import upfirdn2d_cuda",
        "upfirdn2d_cuda.py": "REAL = 'a real build wins'",
        "go.py": script,
    }
    output = output_of(*RUN, "go.py", cwd=repositories.make(tmp_path, files))
    assert output.splitlines() == ["fusedops.dropin.rosinality fusedops.dropin.nvidia", "a real build wins"]
    assert set(PREBUILT_NAMES) == {extension.name for extension in sources.EXTENSIONS if extension.package}


@pytest.mark.parametrize(
    "wrapper",
    [
        """
        import os
        from torch_utils import custom_ops
        _inited, _plugin = False, None
        def is_fast():
            global _inited, _plugin
            if not _inited:
                _inited = True
                try:
                    here = os.path.dirname(__file__)
                    _plugin = custom_ops.get_plugin("bias_act_plugin", ["bias_act.cpp", "bias_act.cu"], None, here)
                except Exception:
                    pass
            return _plugin is not None
        """,
        """
        from torch.utils.cpp_extension import load
        import register
        try:
            fused = load("fused", ["op/fused_bias_act.cpp", "op/fused_bias_act_kernel.cu"])
            has_kernel = True
        except Exception:
            has_kernel = False
        def is_fast():
            return has_kernel and callable(fused.fused_bias_act)
        """,
    ],
    ids=["on first use", "on import"],
)
def test_activating_after_a_failed_build_serves_from_then_on(tmp_path, wrapper):
    repositories.make(tmp_path, {"torch_utils/ops/bias_act.py": wrapper})
    script = "from torch_utils.ops.bias_act import is_fast; import fusedops\n"
    script += "print(is_fast(), fusedops.activate(), is_fast())"
    assert output_of("-c", script, cwd=tmp_path, PATH="", TORCH_EXTENSIONS_DIR=tmp_path).endswith("False None True")


def test_a_failed_build_of_another_extension_keeps_its_error_and_says_what_it_needs(tmp_path):
    script = "from torch.utils.cpp_extension import load; open('other.cpp', 'w'); load('other', ['other.cpp'])"
    result = python(*RUN, "-c", script, cwd=tmp_path, PATH="", TORCH_EXTENSIONS_DIR=tmp_path)
    assert result.returncode == 1
    assert "fusedops does not serve the extension 'other', and compiling it failed. It needs ninja" in result.stderr
