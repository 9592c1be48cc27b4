"""usage: in_target.py stamp | facts | missing FILE | discover ROOT FILE OUT
       in_target.py compile REQUEST FOLDER | load STUB ROOT MODULE...

The builder runs this script with the target's Python, which may have no fusedops.
"""

from __future__ import annotations

import ast
import ctypes
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import sysconfig
import traceback
import types
from pathlib import Path
from typing import Any
from unittest import mock

_LOADERS = ("load", "load_inline")


def stamp() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("No module named 'torch'")
    print(json.dumps([spec.origin, os.stat(spec.origin).st_ctime_ns, sys.version]))


def facts() -> None:
    torch = importlib.import_module("torch")
    folder, cuda = Path(str(torch.__file__)).parent, torch.version.cuda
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
        "torch_folder": str(folder),
        "torch": str(torch.__version__),
        "cuda": cuda,
        "cxx11_abi": int(torch._C._GLIBCXX_USE_CXX11_ABI),
        "standard": max(map(int, standards), default=17),
        "torch_architectures": getattr(torch._C, "_cuda_getArchFlags", str)() or "",
        "nvidia_folders": list(map(str, wheels)),
    }
    print(json.dumps(found))


def missing(file: str) -> None:
    """The file lists texts of pyproject.toml and other requirements. It then lists those that are not installed."""
    metadata, toml, parser = map(importlib.import_module, ("importlib.metadata", "tomli", "packaging.requirements"))
    texts, wanted = json.loads(Path(file).read_text(encoding="utf-8"))
    wanted += [line for text in texts for line in toml.loads(text).get("build-system", {}).get("requires", ())]
    lacking, seen = [], {"torch"}
    for line in wanted:  # The list grows by the dependencies of what is installed.
        try:
            requirement = parser.Requirement(line)
        except parser.InvalidRequirement:  # Old packages have lines such as "six>=1.5.*".
            continue
        if requirement.name in seen or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        seen.add(requirement.name)
        try:
            wanted += metadata.requires(requirement.name) or ()
        except metadata.PackageNotFoundError:
            requirement.marker = None
            lacking.append(str(requirement))
    Path(file).write_text(json.dumps(lacking), encoding="utf-8")


def _asks_to_compile(node: ast.AST, names: set[str]) -> bool:
    functions = [child.func for child in ast.walk(node) if isinstance(child, ast.Call)]
    return any(
        function.id in names
        if isinstance(function, ast.Name)
        else isinstance(function, ast.Attribute)
        and (
            function.attr.startswith("get_plugin") or (function.attr in _LOADERS and "ext" in ast.dump(function.value))
        )
        for function in functions
    )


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
            return sys.modules.setdefault(given["name"], mock.MagicMock())

        return record

    for name in _LOADERS:
        setattr(loaders, name, recorder(inspect.signature(getattr(loaders, name))))
    tree: Any = ast.parse(Path(file).read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "cpp_ext" in (node.module or "")]
    names = {"get_plugin", *(n.asname or n.name for node in imports for n in node.names if n.name in _LOADERS)}
    asking = [node for node in tree.body if _asks_to_compile(node, names)]
    functions = [node.name for node in asking if isinstance(node, ast.FunctionDef) and node.name != "main"]
    # A statement that calls such a function gives it its arguments.
    callers = [node for node in tree.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    asking = [
        node for node in tree.body if node in asking or (node in callers and _asks_to_compile(node, {*functions}))
    ]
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
    if hasattr(ctypes.CDLL(str(file), os.RTLD_NOW), f"PyInit_{name}"):
        spec: Any = importlib.util.spec_from_file_location(".".join([*file.relative_to(root).parts[:-1], name]), file)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def load(stub: str, root: str, *files: str) -> None:
    """Each in a process of its own, since two modules may register the same operator."""
    importlib.import_module("torch")
    sys.path.insert(0, root)
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # A machine without a GPU has no driver.
        ctypes.CDLL(stub)
    for file in files:
        if os.fork() == 0:
            try:
                _load(Path(root), Path(file))
            except BaseException as error:
                print(f"error: {error}", flush=True)
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"error: {Path(file).name} does not load")


if __name__ == "__main__":
    del sys.path[0]  # The builder's modules must not hide the target's.
    commands: dict[str, Any] = {
        "stamp": stamp,
        "facts": facts,
        "missing": missing,
        "discover": discover,
        "compile": compile_request,
        "load": load,
    }
    commands[sys.argv[1]](*sys.argv[2:])
