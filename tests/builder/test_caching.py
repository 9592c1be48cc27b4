"""A file is compiled once, whichever checkout, environment or machine asks for it."""

import re
import socket
import subprocess

import pytest

from fusedops.toolchain import conda
from tests.builder import samples
from tests.builder.conftest import Venv

pytestmark = pytest.mark.heavy


def compiled_by(environment, folder, **variables):
    """Each call makes another checkout of the same sources."""
    output = environment.fusedops("install", samples.thing(folder), **variables)
    assert environment.output("-c", samples.ANSWER) == "42"
    return sorted(re.findall(r"compiling (\S+)", output))


@pytest.fixture
def redis(buildable, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = conda.prefix_with("redis-for-tests", "redis-server") / "bin" / "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        assert any("Ready to accept connections" in line for line in server.stdout)
        yield f"redis://127.0.0.1:{port}"
        server.terminate()


def test_another_checkout_and_environment_compile_nothing(fresh, tmp_path):
    assert compiled_by(fresh, tmp_path / "first") == ["kernel.cu", "module.cpp"]
    other = Venv(tmp_path / "other venv")
    assert compiled_by(other, tmp_path / "deeper" / "second") == []
    assert compiled_by(other, tmp_path / "third", TORCH_CUDA_ARCH_LIST="8.6") == ["kernel.cu"]


def test_a_lab_shares_its_objects_through_redis(fresh, redis, tmp_path, monkeypatch):
    """One user names the server in a variable, and the other in ccache's own file. Both start with empty caches."""
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "one's"))
    assert compiled_by(fresh, tmp_path / "first", CCACHE_REMOTE_STORAGE=redis) == ["kernel.cu", "module.cpp"]
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "another's"))
    (tmp_path / "another's").mkdir()
    (tmp_path / "another's" / "ccache.conf").write_text(f"remote_storage = {redis}\n")
    assert compiled_by(Venv(tmp_path / "other venv"), tmp_path / "second") == []
