import hashlib
import json
import re
import struct
import zipfile

import pytest
import yaml
from cibuildwheel.options import CommandLineArguments, Options

from buildsys import ROOT, version
from ci import container, image
from fusedops.toolchain import architectures, targets
from fusedops.toolchain.lines import LINES
from tests.helpers import output_of, python

RELEASE = ROOT / "ci" / "release.py"
WORKFLOW = yaml.safe_load((ROOT / ".github" / "workflows" / "release.yml").read_text())
LINUX = [target for target in targets.all_targets() if target.is_linux]
each_target = pytest.mark.parametrize("target", LINUX, ids=lambda t: f"{t.line.name}-{t.platform}")


def plan(ref):
    lines = output_of(RELEASE, "plan", ref).splitlines()
    return {name: json.loads(value) for name, _, value in (line.partition("=") for line in lines)}


def test_the_plan_covers_the_matrix():
    outputs = plan(f"refs/tags/v{version()}")
    assert outputs == plan("refs/heads/main")
    assert set(outputs) == set(WORKFLOW["jobs"]["plan"]["outputs"])
    cells = {(line, platform) for line in LINES for platform in ("linux-x86_64", "windows-x64")}
    cells |= {("cu128", "linux-aarch64"), ("cu130", "linux-aarch64"), ("pure", "any")}
    assert {(build["line"], build["platform"]) for build in outputs["builds"]} == cells
    assert len(outputs["tests"]) == 2 * len(cells)
    assert outputs["projects"] == ["fusedops", "fusedops-cu118", "fusedops-cu121", "fusedops-cu128", "fusedops-cu130"]


def test_a_tag_that_disagrees_with_the_version_stops_the_release():
    result = python(RELEASE, "plan", "refs/tags/v99.0")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"'v99.0', but fusedops/__init__.py says {version()}" in result.stderr


def test_only_a_pushed_tag_gets_write_permissions():
    privileged = {name: job for name, job in WORKFLOW["jobs"].items() if "permissions" in job}
    assert set(privileged) == {"publish", "github-release"}
    assert all(job["if"].endswith("&& github.event_name == 'push' }}") for job in privileged.values())
    assert WORKFLOW[True]["push"] == {"tags": ["v*"]}  # YAML reads the key `on` as true.


def test_workflows_name_no_line_and_expand_nothing_in_scripts():
    assert not re.search(r"cu\d{3}", json.dumps(WORKFLOW))
    assert not any("${{" in step.get("run", "") for job in WORKFLOW["jobs"].values() for step in job["steps"])


def write_wheel(path, code=b"code"):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("fusedops/_C.module", path.name.encode() + struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 4) + code)


@pytest.fixture
def built(tmp_path):
    names = [f"fusedops-{version()}.tar.gz", f"fusedops-{version()}-py3-none-any.whl"]
    names += [f"fusedops_{t.line.name}-{version()}-cp37-abi3-{t.platform_tag}.whl" for t in targets.all_targets()]
    (tmp_path / "built").mkdir()
    for name in names:
        write_wheel(tmp_path / "built" / name)
    return tmp_path / "built"


def test_a_release_is_sorted_by_project_with_checksums(built, tmp_path):
    output_of(RELEASE, "collect", built, tmp_path / "out")
    assert [path.parent.name for path in tmp_path.glob("out/*/*.tar.gz")] == ["fusedops"]
    assert len(list(tmp_path.glob("out/fusedops-cu128/*"))) == 3
    sums = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in built.iterdir()}
    assert set((tmp_path / "out" / "SHA256SUMS").read_text().splitlines()) == sums


def test_a_missing_wheel_or_an_sdist_of_a_line_stops_the_release(built, tmp_path):
    next(built.glob("*cu118*linux*")).rename(built / f"fusedops_cu118-{version()}.tar.gz")
    result = python(RELEASE, "collect", built, tmp_path / "out")
    assert "0 files match fusedops_cu118" in result.stderr
    assert f"fusedops_cu118-{version()}.tar.gz is unexpected" in result.stderr
    assert result.returncode == 1
    assert not (tmp_path / "out").exists()


def test_only_a_windows_or_arm_wheel_may_be_left_out_and_the_release_says_so(built, tmp_path):
    def wheel(pattern):
        return next(built.glob(pattern))

    def mark(path, test):
        return marks / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.{test}"

    marks, out = tmp_path / "marks", tmp_path / "out"
    wheel("*cu118*win*").unlink()
    write_wheel(wheel("*cu121*win*"), b"else")
    output_of(RELEASE, "passed", wheel("*cu121*linux*"), "oldest", marks)
    assert list(marks.iterdir()) == [mark(wheel("*cu121*linux*"), "oldest")]
    for path in built.iterdir():
        for test in ("oldest", "newest", "wine"):
            mark(path, test).touch()
    mark(wheel("*cu128*win*"), "wine").unlink()
    mark(wheel("*cu130*aarch64*"), "newest").unlink()
    output_of(RELEASE, "collect", built, out, "--marks", marks)
    missing = re.findall(r"No (\w+) wheel for (\w+)", (out / "NOTES.md").read_text())
    assert missing == [("cu118", "windows"), ("cu121", "windows"), ("cu128", "windows"), ("cu130", "linux")]
    assert len(list(out.glob("*/*"))) == len(list(built.iterdir())) - 3

    mark(wheel("*cu130*x86_64*"), "oldest").unlink()
    assert "not passed the tests on oldest" in python(RELEASE, "collect", built, out / "2", "--marks", marks).stderr
    assert not (out / "2").exists()


def test_no_job_waits_for_every_build_or_test_to_pass():
    for name in ("test", "wine", "gpu", "collect"):
        assert "!cancelled()" in WORKFLOW["jobs"][name]["if"]
        assert not re.search(r"needs\.(build|test|wine)", WORKFLOW["jobs"][name]["if"])


@each_target
def test_cibuildwheel_parses_each_cell(target):
    variables = container.variables(target, container.Image("podman", "localhost/our-image"))
    identifier = container.arguments(target)[1]
    listed = output_of("-m", "cibuildwheel", "--print-build-identifiers", "--only", identifier, cwd=ROOT, **variables)
    assert listed == identifier

    arguments = CommandLineArguments.defaults()
    arguments.package_dir = ROOT
    options = Options("linux", arguments, variables).build_options(identifier)
    inside = options.environment.as_dictionary({})
    assert inside["TORCH_CUDA_ARCH_LIST"] == target.line.architectures
    assert inside["CXX"] == f"{image.PREFIX}/bin/{target.processor}-conda-linux-gnu-g++"
    assert f"--plat {target.platform_tag} " in options.repair_command
    assert options.manylinux_images[target.processor] == "localhost/our-image"
    assert inside["CUDA_HOME"].startswith(str(image.PREFIX))
    assert re.search(rf"/manylinux_2_28_{target.processor}@sha256:\w{{64}}$", container.pinned_base(target))
    assert not options.audit_command
    assert options.container_engine.name == "podman"


def test_the_recipe_of_the_image_is_whole(tmp_path):
    container.copy_recipe(tmp_path)
    assert output_of("-S", "-c", "from ci import image; print(image.PREFIX)", cwd=tmp_path) == str(image.PREFIX)
    assert f"/opt/python/{container.PYTHON}-{container.PYTHON}/" in (ROOT / "ci" / "Containerfile").read_text()


def test_no_container_engine_is_explained(tmp_path):
    result = python(ROOT / "ci" / "build_wheel.py", "cu121", "--container", PATH=tmp_path)
    assert result.returncode == 1
    assert "needs Docker or Podman, and neither is on PATH" in result.stderr


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_the_table_in_the_docs_is_the_matrix(line):
    wanted = architectures.parse(line.architectures)
    platforms = [
        f"{name} (glibc {targets.Target(line, name).glibc})" if name.startswith("linux") else name
        for name in line.platforms
    ]
    cells = [f"`fusedops-{line.name}`", line.toolkit, line.driver, " ".join(wanted.machine_code), *wanted.ptx]
    row = f"| {' | '.join(map(str, cells))} | {', '.join(platforms)} |"
    assert row in (ROOT / "docs" / "install.md").read_text(encoding="utf-8").splitlines()
