"""Runs in every Python of a build. It makes torch answer as it would on the machine that the wheel is for."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import Any, Callable

_WORK = Path(os.environ["FUSEDOPS_WORK"])
_SETTINGS = json.loads((_WORK / "python.json").read_text(encoding="utf-8"))
_ARGUMENTS = "FUSEDOPS_SETUP_ARGUMENTS"


def _report(event: str, text: str = "") -> None:
    with (_WORK / "events").open("a", encoding="utf-8") as events:
        events.write(json.dumps([event, text]) + "\n")


def _pretend(torch: Any) -> None:
    """The machine has one of each wanted GPU. The oldest is the current one, and so decides what the code may use."""
    codes = _SETTINGS["machine_code"]
    capabilities = [tuple(map(int, code.rstrip("af").split("."))) for code in codes]

    def capability(device: Any = None) -> tuple[int, ...]:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return capabilities[index or 0]

    def properties(device: Any = None) -> Any:
        major, minor = capability(device)
        return types.SimpleNamespace(
            name="GPU", major=major, minor=minor, total_memory=1 << 34, multi_processor_count=64
        )

    def answer(name: str, pretended: Callable[..., Any]) -> None:
        real = getattr(torch.cuda, name)

        def function(*arguments: Any, **options: Any) -> Any:
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
                return real(*arguments, **options)
            _report("cure", "gpu-questions")
            return pretended(*arguments, **options)

        setattr(torch.cuda, name, function)

    answer("is_available", lambda: True)
    answer("device_count", lambda: len(codes))
    answer("current_device", lambda: 0)
    answer("get_device_name", lambda device=None: "GPU")
    answer("get_device_capability", capability)
    answer("get_device_properties", properties)
    answer("get_arch_list", lambda: [f"sm_{code.replace('.', '')}" for code in codes])


def _run_with_old_locals(source: str, scope: dict[str, Any]) -> None:
    """From Python 3.13, a function's locals() lacks what exec() has set. Many a setup.py reads its version so."""
    kept: dict[types.FrameType, dict[str, Any]] = {}

    def locals_of(frame: types.FrameType) -> dict[str, Any]:
        names: Any = frame.f_locals
        if isinstance(names, dict):  # An older Python, or no function.
            return names
        _report("cure", "locals")
        kept.setdefault(frame, {}).update(names)
        return kept[frame]

    def old_exec(code: Any, *scopes: Any, **options: Any) -> None:
        frame = sys._getframe(1)
        exec(code, *(scopes if scopes or options else (frame.f_globals, locals_of(frame))), **options)

    scope.update(exec=old_exec, locals=lambda: locals_of(sys._getframe(1)))
    exec(compile(source, "setup.py", "exec", dont_inherit=True), scope)


def _patch_setuptools_backend(backend: Any) -> None:
    """It runs setup.py with `exec`, once sys.argv is set."""

    def run_setup(source: str, scope: dict[str, Any]) -> None:
        sys.argv += json.loads(os.environ.get(_ARGUMENTS, "[]"))
        if "exec(" in source and "locals()" in source and "locals" in _SETTINGS["cures"]:
            _run_with_old_locals(source, scope)
        else:
            exec(compile(source, "setup.py", "exec", dont_inherit=True), scope)

    vars(backend)["exec"] = run_setup


def _report_wheels(module: Any) -> None:
    """The front end gets the name of a wheel only when this process has ended, so it can still be worked on."""
    backend = module
    for name in filter(None, _SETTINGS["backend"].partition(":")[2].split(".")):
        backend = getattr(backend, name)

    def reporting(build: Callable[..., str], earlier: str | None) -> Callable[..., str]:
        def hook(wheel_directory: str, config_settings: Any = None, *rest: Any, **named: Any) -> str:
            if config_settings:
                _report("configured")
            if earlier and not config_settings:
                _report("reused", earlier)
                return os.path.basename(shutil.copy(earlier, wheel_directory))
            name = build(wheel_directory, config_settings, *rest, **named)
            _report("wheel", os.path.abspath(os.path.join(wheel_directory, name)))
            return name

        return hook

    for name, earlier in (("build_wheel", _SETTINGS["earlier_wheel"]), ("build_editable", None)):
        if hasattr(backend, name):
            setattr(backend, name, reporting(getattr(backend, name), earlier))


def _pip_install(*arguments: str) -> None:
    """entry.py hands this to `fusedops install`, which keeps torch. Old setuptools' own installer would not."""
    subprocess.check_call([sys.executable, "-m", "pip", "install", *arguments])


def _develop_with_pip(module: Any) -> None:
    def run(command: Any) -> None:
        taken = [word for word in _SETTINGS["script_arguments"] if word not in sys.argv]  # By setup.py, for itself.
        os.environ[_ARGUMENTS] = json.dumps(taken)
        flags = [flag for flag in ("--user", "--no-deps") if getattr(command, flag[2:].replace("-", "_"))]
        _pip_install("-e", ".", *flags, *(["--prefix", command.prefix] if "--prefix" in " ".join(sys.argv) else []))

    if os.path.basename(sys.argv[0]) == "setup.py":
        module.develop.run = run


def _install_without_eggs(module: Any) -> None:
    def run(command: Any) -> None:
        command.single_version_externally_managed = True
        original(command)
        if command.root is None and command.distribution.install_requires:
            _pip_install(*["--user"] * bool(command.user), "--", *command.distribution.install_requires)

    original, module.install.run = module.install.run, run


def _patch_torchs_builder(loaders: Any) -> None:
    """The wrapper round nvcc chooses the architectures. torch does not quote its own folder in every command."""
    torch = os.path.join(os.environ["FUSEDOPS_HOME"], "torch")
    vars(loaders).update(_get_cuda_arch_flags=lambda *_, **__: [], _TORCH_PATH=torch, TORCH_LIB_PATH=f"{torch}/lib")
    run_ninja, build_extensions = loaders._run_ninja_build, loaders.BuildExtension.build_extensions

    def run_ninja_afresh(build_directory: str, *rest: Any, **named: Any) -> Any:
        """ninja cannot see what the wrapper adds, so an object in the project's folder may be for another GPU."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(build_directory, ".ninja_log"))
        return run_ninja(build_directory, *rest, **named)

    def build_counted(command: Any) -> Any:
        _report("planned", str(sum(len(extension.sources) for extension in command.extensions)))
        return build_extensions(command)

    loaders._run_ninja_build, loaders.BuildExtension.build_extensions = run_ninja_afresh, build_counted


_PATCHES: dict[str, list[Callable[[Any], None]]] = {
    "torch": [_pretend] if "gpu-questions" in _SETTINGS["cures"] else [],
    "torch.utils.cpp_extension": [_patch_torchs_builder],
    "setuptools.build_meta": [_patch_setuptools_backend],
    "setuptools.command.develop": [_develop_with_pip],
    "setuptools.command.install": [_install_without_eggs],
}
_PATCHES.setdefault(_SETTINGS["backend"].partition(":")[0], []).append(_report_wheels)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in _PATCHES else []
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                for patch in _PATCHES[name]:
                    patch(module)

            spec.loader.exec_module = exec_module
        return spec


runpy.run_path(os.environ["FUSEDOPS_ENTRY"])
sys.meta_path.insert(0, _Finder())
with contextlib.suppress(ImportError):  # setuptools supplies distutils through a .pth file, which PYTHONPATH ignores.
    importlib.import_module("_distutils_hack").add_shim()
