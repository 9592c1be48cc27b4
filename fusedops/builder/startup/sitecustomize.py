"""Runs in every Python of a build. It makes torch answer as it would on the machine that the wheel is for."""

from __future__ import annotations

import importlib.machinery
import json
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

_WORK = Path(os.environ["FUSEDOPS_WORK"])
_USES_CUDA = re.compile(r"(?m)^(?!\s*(from |import |#)).*\b(CUDAExtension\b|(LANGUAGES|enable_language)\b.*\bCUDA\b)")
# A project's own switch, such as getenv("THING_FORCE_BUILD", "FALSE") == "TRUE", with the value that turns it on.
# Without the switch the project downloads a wheel, or leaves its CUDA code out.
_SWITCH = re.compile(r"""(?i)["'](\w+_FORCE_(?:BUILD|CUDA))["'][^()]*\)\s*==\s*["'](1|true|on|yes)["']""")

# A variable that may turn the extension on, and the line after it, which often has the value that does so.
_MAYBE_SWITCH = re.compile(
    r"""(?:getenv|environ\.get)\(\s*["'](\w+_(?:EXT|EXTENSIONS?|OPS|CUDA))["'](?=(.*\n?.*))""",
)
_TURNS_OFF = re.compile(r"(^|_)(NO|SKIP|DISABLE|WITHOUT)_")
_COMPARED = re.compile(r"""(?i)[=!]=\s*["'](1|true|on|yes)["']""")


def _report(kind: str, text: str = "") -> None:
    with (_WORK / "events").open("a", encoding="utf-8") as events:
        events.write(json.dumps([kind, text]) + "\n")


def _pretend(torch: Any) -> None:
    wanted = json.loads((_WORK / "settings.json").read_text(encoding="utf-8"))["machine_code"]
    major, minor = map(int, wanted[0].rstrip("af").split("."))  # The oldest GPU decides what the code may use.
    gpu = types.SimpleNamespace(name="GPU", major=major, minor=minor, total_memory=1 << 34, multi_processor_count=64)

    def answer(name: str, value: Any) -> None:
        real = getattr(torch.cuda, name)

        def function(*arguments: Any, **options: Any) -> Any:
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
                return real(*arguments, **options)
            _report("cure", "answered its questions about the GPU as the target machine would")
            return value

        setattr(torch.cuda, name, function)

    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": gpu.name}
    answers.update(get_device_capability=(major, minor), get_device_properties=gpu)
    for name, value in {**answers, "get_arch_list": [f"sm_{word.replace('.', '')}" for word in wanted]}.items():
        answer(name, value)


def _run_with_old_locals(source: str, scope: dict[str, Any]) -> None:
    """From Python 3.13, a function's locals() lacks what exec() has set. Many a setup.py reads its version so."""
    kept: dict[types.FrameType, dict[str, Any]] = {}

    def locals_of(frame: types.FrameType) -> dict[str, Any]:
        names: Any = frame.f_locals
        if isinstance(names, dict):  # An older Python, or no function.
            return names
        _report("cure", "let locals() see what exec() has set, as before Python 3.13")
        kept.setdefault(frame, {}).update(names)
        return kept[frame]

    def old_exec(code: Any, *scopes: Any, **options: Any) -> None:
        frame = sys._getframe(1)
        exec(code, *(scopes if scopes or options else (frame.f_globals, locals_of(frame))), **options)

    scope.update(exec=old_exec, locals=lambda: locals_of(sys._getframe(1)))
    exec(compile(source, "setup.py", "exec", dont_inherit=True), scope)


def _text(name: str) -> str:
    return Path(name).read_text("utf-8-sig", "replace") if Path(name).is_file() else ""


def _examine_project() -> None:
    """pip runs a project's build in the project's folder. For an sdist or a URL, only then can its files be read."""
    setup, pyproject = _text("setup.py"), _text("pyproject.toml")
    if setup:
        os.environ["FUSEDOPS_PROJECT"] = os.getcwd()
    if "exec(" in setup and "locals()" in setup:
        _PATCHES["setuptools.build_meta"] = lambda backend: vars(backend).update(exec=_run_with_old_locals)
    if pyproject:
        _report("pyproject", pyproject)
    cmake = _text("CMakeLists.txt") if re.search("(?i)cmake|scikit.build|skbuild", setup + pyproject) else ""
    if _USES_CUDA.search(f"{setup}\n{cmake}") and any(Path().rglob("*.cu")):
        _report("expects CUDA")
    for name, value in _SWITCH.findall(setup):
        if os.environ.get(name) is None:
            os.environ[name] = value
            _report("cure", f"set {name}={value}")
    for name, after in _MAYBE_SWITCH.findall(setup) if re.search("(CUDA|Cpp)Extension", setup) else ():
        if name not in os.environ and not _TURNS_OFF.search(name):
            _report("switch", f"{name}={[*_COMPARED.findall(after), '1'][0]}")


def _redirect(loaders: Any) -> None:
    """The wrapper round nvcc chooses the architectures. torch does not quote its own folder in every command."""
    vars(loaders).update(_get_cuda_arch_flags=lambda *_, **__: [])
    vars(loaders).update(_TORCH_PATH=str(_WORK / "torch"), TORCH_LIB_PATH=str(_WORK / "torch" / "lib"))


_PATCHES = {"torch": _pretend, "torch.utils.cpp_extension": _redirect}


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                run(module)
                _PATCHES[name](module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
sys.path.extend(map(str, sorted(_WORK.glob("brought/*"))))
_examine_project()
