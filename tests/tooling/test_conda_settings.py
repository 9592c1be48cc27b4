"""The user's conda settings, as a real micromamba reads them."""

import sys

import pytest

from fusedops.toolchain import conda, conda_settings
from tests import repositories

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fetches micromamba for Linux")

MINIFORGE = {
    "base/.condarc": "channels: [conda-forge]\nmirrored_channels:\n  conda-forge: [https://public.example/f]\n"
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    program = conda.prefix_with("micromamba-for-tests", "micromamba>=2") / "bin" / "micromamba"
    for name, value in {"HOME": tmp_path, "MAMBA_ROOT_PREFIX": tmp_path / "base", "MAMBA_EXE": program}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("CONDA_EXE", "CONDARC", "CONDA_CHANNEL_ALIAS", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MIRROR", "m.example")

    def settings(files):
        repositories.write(tmp_path, {**MINIFORGE, **files})
        return conda._settings(sys.executable)

    return settings


@pytest.mark.parametrize(
    ("files", "url"),
    [
        ({}, "https://public.example/f"),
        ({".condarc": "\ufeffchannel_alias: https://m.example/\r\n"}, "https://m.example/conda-forge"),
        ({".condarc": "channel_alias: https://${MIRROR}/a"}, "https://m.example/a/conda-forge"),
        (
            {".conda/condarc.d/a.yml": "custom_channels: {conda-forge: https://m.example}"},
            "https://m.example/conda-forge",
        ),
        ({"base/.condarc": "channels: [defaults, https://m.example/conda-forge/]"}, "https://m.example/conda-forge"),
    ],
)
def test_the_users_mirror_is_used(read, files, url):
    assert conda_settings.channel(read(files)) == url


def test_a_server_that_conda_gives_in_parts():
    alias = {"scheme": "https", "auth": "me:secret", "location": "m.example/a", "token": None}
    assert conda_settings.channel({"channel_alias": alias}) == "https://me:secret@m.example/a/conda-forge"


def test_the_users_proxy_and_certificates_are_used(read, tmp_path, monkeypatch):
    settings = read({".condarc": "proxy_servers:\n  https: http://proxy.example:8\n", "ca.pem": ""})
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    wanted = {"HTTPS_PROXY": "http://proxy.example:8", "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    assert conda_settings.network_variables(settings) == wanted
