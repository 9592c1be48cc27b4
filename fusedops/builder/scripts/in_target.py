"""usage: in_target.py facts | pip | architectures | requirements FOLDER NAME... | backend FOLDER HOOK [ARGUMENT]
       in_target.py discover ROOT FILE OUT | compile REQUEST FOLDER | load STUB ROOT MODULE...

The builder runs this script with the target's Python, which may have no fusedops.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import importlib
import importlib.util
import inspect
import json
import os
import re
import runpy
import sys
import sysconfig
import traceback
import types
from pathlib import Path
from typing import Any, Sequence

# torch's own version of these is there, or none can be. A project is built for the NumPy that it will run with.
_NEVER_BROUGHT = ("torch", "torchvision", "torchaudio", "triton")


def facts() -> None:
    """From torch's files, since importing it takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("No module named 'torch'")
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    cuda, c10 = version["cuda"], folder / "lib" / "libc10.so"
    standards = re.findall(
        r"-fPIC\W+-std=c\+\+(\d\d)", (folder / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
    )
    nvidia = importlib.util.find_spec("nvidia")
    wheels = [path for home in (nvidia and nvidia.submodule_search_locations) or () for path in Path(home).iterdir()]
    # From CUDA 13 most of them share one folder, which comes first if it is that of torch's CUDA.
    shared = f"cu{str(cuda).partition('.')[0]}"
    wheels = sorted(
        (path for path in wheels if path.name == shared or not re.fullmatch(r"cu\d+", path.name)),
        key=lambda path: path.name != shared,
    )
    found = {
        "python_version": "{}.{}".format(*sys.version_info),
        "abi": sysconfig.get_config_var("SOABI"),
        "python_include": sysconfig.get_paths()["include"],
        "conda_prefix": sys.base_prefix if Path(sys.base_prefix, "conda-meta").is_dir() else None,
        "torch_folder": str(folder),
        "torch": version["__version__"],
        "cuda": cuda,
        "cxx11_abi": int(bool(re.search(rb"_ZN3c105ErrorC[12]E\w*__cxx11", c10.read_bytes()))),
        "standard": max(map(int, standards), default=17),
        "nvidia_folders": list(map(str, wheels)),
    }
    print(json.dumps(found))


def pip_version() -> None:
    """Prints Python's ABI too."""
    version = importlib.import_module("pip").__version__ if importlib.util.find_spec("pip") else "0"
    print(json.dumps([sysconfig.get_config_var("SOABI"), [int(part) for part in re.findall(r"\d+", version)[:2]]]))


def architectures() -> None:
    print(json.dumps(getattr(importlib.import_module("torch")._C, "_cuda_getArchFlags", str)() or ""))


def _build_system(folder: str) -> dict[str, Any]:
    file = Path(folder, "pyproject.toml")
    table = importlib.import_module("tomli").loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    return {"build-backend": "setuptools.build_meta:__legacy__", **table.get("build-system", {})}


def requirements(folder: str, *also: str) -> None:
    """Prints the project's backend, and those of its build requirements, and of `also`, that are not met."""
    parser = importlib.import_module("packaging.requirements")
    metadata = importlib.import_module("pip._internal.metadata").get_default_environment()  # Python 3.7 has no other.
    system, unmet = _build_system(folder), []
    for line in (*system.get("requires", ()), *also):
        try:
            wanted = parser.Requirement(line)
        except parser.InvalidRequirement:  # Old packages have lines such as "six>=1.5.*".
            continue
        name = wanted.name.lower()
        if name in _NEVER_BROUGHT or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        found = metadata.get_distribution("numpy" if name == "oldest-supported-numpy" else name)
        if found is None or not ("numpy" in name or wanted.specifier.contains(str(found.version), prereleases=True)):
            wanted.marker = None
            unmet.append(str(wanted))
    print(json.dumps([system["build-backend"], unmet]))


def call_backend(folder: str, hook: str, *arguments: str) -> None:
    """As a front end would. A hook that is missing gives an empty list."""
    os.chdir(folder)
    system = _build_system(".")
    sys.path[:0] = map(os.path.abspath, system.get("backend-path", ()))
    module, _, attribute = system["build-backend"].partition(":")
    backend = importlib.import_module(module)
    for name in filter(None, attribute.split(".")):
        backend = getattr(backend, name)
    print(f"\n{json.dumps(getattr(backend, hook, list)(*arguments))}")


def _statements_with(calls: list[ast.Call], statements: list[ast.stmt]) -> list[ast.stmt]:
    return [node for node in statements if not set(calls).isdisjoint(ast.walk(node))]


def _as_module(root: Path, file: Path) -> types.ModuleType:
    """An empty module in the file's place. Its packages are empty too, since their own code may need anything."""
    parts = file.relative_to(root).with_suffix("").parts
    package = parts[:-1]
    for depth in range(1, len(parts)):
        parent = types.ModuleType(".".join(parts[:depth]))
        parent.__path__ = [str(root.joinpath(*parts[:depth]))]
        sys.modules.setdefault(parent.__name__, parent)
    module = types.ModuleType(".".join(package if parts[-1] == "__init__" and package else parts))
    module.__file__, module.__package__ = str(file), ".".join(package)
    sys.path[:0] = [str(folder) for folder in reversed(file.parents) if folder == root or root in folder.parents]
    return module


def discover(root: str, file: str, out: str) -> None:
    """Run a file as far as its last request to compile, and write the requests down instead of serving them.

    A statement that fails is passed over. Functions that make a request and need no argument are called.
    """
    loaders, requests = importlib.import_module("torch.utils.cpp_extension"), []

    def recorder(signature: inspect.Signature) -> Any:
        def record(*arguments: Any, **options: Any) -> Any:
            given = json.loads(json.dumps(signature.bind(*arguments, **options).arguments, default=str))
            requests.append({"arguments": given, "cwd": os.getcwd()})
            return sys.modules.setdefault(given["name"], importlib.import_module("unittest.mock").MagicMock())

        return record

    finder = runpy.run_path(str(Path(__file__).parents[2] / "prebuilt" / "loader_calls.py"))
    for name in finder["TORCH_LOADERS"]:
        setattr(loaders, name, recorder(inspect.signature(getattr(loaders, name))))
    tree: Any = ast.parse(Path(file).read_bytes())
    asking = _statements_with(finder["calls_in"](tree), tree.body)
    functions = [node.name for node in asking if isinstance(node, ast.FunctionDef) and node.name != "main"]
    # A statement that calls such a function gives it its arguments.
    plain = [node for node in tree.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    callers = _statements_with(finder["calls_in"](tree, also=functions), plain)
    asking = [node for node in tree.body if node in asking or node in callers]
    # A function may use what is defined after it, so later definitions and imports run too.
    last = tree.body.index(asking[-1]) if asking else -1
    later = [
        node
        for node in tree.body[last + 1 :]
        if functions and isinstance(node, (ast.FunctionDef, ast.Import, ast.ImportFrom))
    ]
    scope = vars(_as_module(Path(root), Path(file)))
    for node in [*tree.body[: last + 1], *later, *(ast.parse(f"{name}()").body[0] for name in functions)]:
        tree.body = [node]
        try:
            exec(compile(tree, file, "exec", dont_inherit=True), scope)
        except (Exception, SystemExit):
            traceback.print_exc()
    Path(out).write_text(json.dumps(requests if asking else None), encoding="utf-8")


def compile_request(file: str, folder: str) -> None:
    arguments = json.loads(Path(file).read_text(encoding="utf-8"))
    loaders = importlib.import_module("torch.utils.cpp_extension")
    vars(loaders)["_import_module_from_library"] = lambda *_: None  # `load` checks it, once it is in its wheel.
    loader = loaders.load_inline if "cpp_sources" in arguments else loaders.load
    loader(**arguments, build_directory=folder, verbose=True)


def _load(root: Path, file: Path) -> None:
    name = file.name.partition(".")[0]
    packages = file.relative_to(root).parts[:-1] if root in file.parents else ()
    if hasattr(ctypes.CDLL(str(file), os.RTLD_NOW), f"PyInit_{name}"):
        spec: Any = importlib.util.spec_from_file_location(".".join([*packages, name]), file)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _error_from(root: Path, file: Path, loaded_first: Sequence[str]) -> str:
    """In a process of its own, since two modules may register the same operator."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            for other in loaded_first:
                with contextlib.suppress(OSError):
                    ctypes.CDLL(other, os.RTLD_GLOBAL)
            _load(root, file)
        except BaseException as error:
            # Its dependencies are installed after it has been built.
            if not isinstance(error.__cause__ or error, ModuleNotFoundError):
                os.write(writer, os.fsencode(str(error) or repr(error)))
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        message = os.fsdecode(pipe.read())
    return f"{file} crashes as it is loaded" if os.wait()[1] else message


def load(stub: str, root: str, *files: str) -> None:
    """Prints the error of each file that does not load. A package may load another of them first."""
    importlib.import_module("torch")
    sys.path.insert(0, root)
    for driver in ("libcuda.so.1", stub):  # A machine without a GPU has no driver.
        with contextlib.suppress(OSError):
            ctypes.CDLL(driver)
            break
    errors = {}
    for file in files:
        error = _error_from(Path(root), Path(file), ())
        others = [other for other in files if other != file and os.path.dirname(other) == os.path.dirname(file)]
        if error and (not others or _error_from(Path(root), Path(file), others)):
            errors[file] = error
    print(f"\n{json.dumps(errors)}", flush=True)
    os._exit(0)  # torch takes half a second to shut down.


if __name__ == "__main__":
    del sys.path[0]  # The builder's modules must not hide the target's.
    commands: dict[str, Any] = {
        "facts": facts,
        "pip": pip_version,
        "architectures": architectures,
        "requirements": requirements,
        "backend": call_backend,
        "discover": discover,
        "compile": compile_request,
        "load": load,
    }
    commands[sys.argv[1]](*sys.argv[2:])
