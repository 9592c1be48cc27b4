"""The table of known digests, against the real checkouts that it was made from."""

import json

import pytest

from fusedops.dropin import sources
from tests.helpers import output_of

NVIDIA = {"bias_act_plugin", "upfirdn2d_plugin"}
ROSINALITY = {"fused", "upfirdn2d"}
SERVED = {
    **dict.fromkeys(["stylegan3", "PyTorch-StudioGAN", "eg3d", "DragGAN"], NVIDIA | {"filtered_lrelu_plugin"}),
    **dict.fromkeys(["stylegan2-ada-pytorch", "R3GAN", "StyleCLIP"], NVIDIA),
    **dict.fromkeys(["stylegan2-pytorch", "score_sde_pytorch", "pixel2style2pixel", "BasicSR"], ROSINALITY),
    "imaginaire": {"bias_act_cuda", "upfirdn2d_cuda"},
}


@pytest.mark.parametrize("name", SERVED)
def test_scan_serves_what_the_checkout_compiles(checkout, name):
    report = json.loads(output_of("-m", "fusedops", "scan", checkout(name).source, "--json"))
    assert {entry["name"] for entry in report["extensions"] if entry["status"] == "served"} >= SERVED[name]


def test_every_digest_is_that_of_a_real_file(checkout):
    tables = [table for extension in sources.EXTENSIONS for table in (extension.sources, extension.headers)]
    listed = {(name, digest) for table in tables for name, digests in table.items() for digest in digests}
    names = {name for name, _ in listed}
    files = [file for name in SERVED for file in checkout(name).source.rglob("*") if file.name in names]
    assert listed - {(file.name, sources.digest(file.read_bytes())) for file in files} == set()
