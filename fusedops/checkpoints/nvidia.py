"""The generator in a .pkl of stylegan2-ada-pytorch or stylegan3.

Our plain classes have the attributes of NVIDIA's, so each pickled module's state goes into the plain class of its name.
"""

from __future__ import annotations

import ast
import functools
from typing import Any

from torch import Tensor, nn

from fusedops.checkpoints import CheckpointError
from fusedops.checkpoints.unpickling import Array, Inert, Persistent
from fusedops.networks import callees, catalogue, definitions, digests
from fusedops.networks.families.shared.plain_ops import activation_funcs
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.families.stylegan3 import plain as stylegan3
from fusedops.networks.methods import PLAIN

# Of Generator.forward. It is never accelerated, so it has no row in a table.
_GENERATORS = {"763288d880a28687": "stylegan3", "b0992efe1965b285": "stylegan2-ada-pytorch", "495c15b34c8e108f": PLAIN}
_PLAIN: dict[str, type[nn.Module]] = {
    "stylegan2.FullyConnectedLayer": stylegan2.FullyConnectedLayer,
    "stylegan2.MappingNetwork": stylegan2.MappingNetwork,
    "stylegan2.Conv2dLayer": stylegan2.Conv2dLayer,
    "stylegan2.SynthesisLayer": stylegan2.SynthesisLayer,
    "stylegan2.ToRGBLayer": stylegan2.ToRGBLayer,
    "stylegan2.SynthesisBlock": stylegan2.SynthesisBlock,
    "stylegan2.SynthesisNetwork": stylegan2.SynthesisNetwork,
    "stylegan3.MappingNetwork": stylegan2.MappingNetwork,
    "stylegan3.SynthesisInput": stylegan3.SynthesisInput,
    "stylegan3.SynthesisLayer": stylegan3.SynthesisLayer,
    "stylegan3.SynthesisNetwork": stylegan3.SynthesisNetwork,
}
_OPS = {"bias_act", "conv2d_gradfix", "conv2d_resample", "filtered_lrelu", "fma", "upfirdn2d"}
_DECORATORS = {"persistent_class", "profiled_function"}


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"has a generator that fusedops does not know to compute the same as its own: {what}. Load it in the "
        "repository that trained it, with that one's `legacy.load_network_pkl`, under `fusedops run`."
    )


@functools.lru_cache(maxsize=4)
def _top_level(source: str) -> dict[str, Any]:
    """Its classes and functions. Any other statement but an import could change them."""
    found: dict[str, Any] = {}
    for node in definitions.compiled(source)[0].body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            found[node.name] = node
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                is_usual = str(getattr(node, "module", "")).endswith("ops") and not alias.asname
                if alias.name == "*" or ((alias.asname or alias.name) in {*_OPS, *found} and not is_usual):
                    raise _refusal(f"line {node.lineno} of its source imports other ops")
        elif not digests.is_docstring(node):
            raise _refusal(f"line {node.lineno} of its source is neither a definition nor an import")
    return found


def _has_own_ways(node: Any) -> bool:
    """Whether a decorator, or more of a class than its `forward`, could bear on a result."""
    if not {getattr(decorator, "attr", None) for decorator in node.decorator_list} <= _DECORATORS:
        return True
    if isinstance(node, ast.FunctionDef):
        return False
    names = [getattr(member, "name", "_") for member in node.body if not digests.is_docstring(member)]
    is_plain_module = [getattr(base, "attr", None) for base in node.bases] == ["Module"]
    return not is_plain_module or any(name.startswith("_") and name != "__init__" for name in names)


def _plain_class(pickled: Persistent) -> type[nn.Module]:
    name, top_level, known = f"{pickled.class_name}.forward", _top_level(pickled.source), catalogue.load().methods
    node = top_level.get(pickled.class_name)
    members = {getattr(member, "name", None): member for member in getattr(node, "body", ())}
    if "forward" not in members or _has_own_ways(node) or _has_own_ways(members["forward"]):
        raise _refusal(f"its {pickled.class_name} is defined in another way")
    code = next(code for code, each in definitions.compiled(pickled.source)[1].items() if each is members["forward"])
    for called in {path[0] for path in callees.names_read(code)} & top_level.keys():
        if (called, digests.digest(top_level[called])) not in known or _has_own_ways(top_level[called]):
            raise _refusal(f"its {called} differs")
    digest = digests.digest(members["forward"])
    if name == "Generator.forward" and digest in _GENERATORS:
        return stylegan2.Generator
    if (name, digest) not in known or known[name, digest].label not in _PLAIN:
        raise _refusal(f"its {name} differs")
    return _PLAIN[known[name, digest].label]


def _check_settings(module: nn.Module) -> None:
    """NVIDIA's classes allow more than any official configuration uses, and than ours have."""
    name, tensors = type(module).__name__, {**module._parameters, **module._buffers}
    if getattr(module, "activation", "linear") not in activation_funcs:
        raise _refusal(f"its {name} has the activation {module.activation}")
    if getattr(tensors.get("resample_filter"), "shape", (4, 4)) != (4, 4):
        raise _refusal(f"its {name} has a filter that is not 4 x 4")
    if isinstance(module, stylegan2.SynthesisLayer) and module.weight.shape[2:] != (3, 3):
        raise _refusal(f"its {name} has weights that are not 3 x 3")
    if isinstance(module, stylegan2.MappingNetwork) and not (module.z_dim and "w_avg" in tensors):
        raise _refusal(f"its {name} has no z or no average")


def _module(pickled: object) -> nn.Module:
    if not isinstance(pickled, Persistent):
        raise _refusal(f"it has a layer of the class {type(pickled).__name__}, without source")
    kind, state = _plain_class(pickled), pickled.state
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    if kind is stylegan2.SynthesisBlock:
        module.fused_modconv_default = True  # type: ignore[assignment]  # ADA's have none, and it changes no result.
    for name, value in state.items():
        if not name.startswith("_") and not isinstance(value, Inert) and name != "fused_modconv_default":
            setattr(module, name, False if name == "channels_last" else value)
        elif isinstance(value, Array):
            setattr(module, name, value.tensor().tolist())
    for name, value in state["_parameters"].items():
        module.register_parameter(name, None if value is None else nn.Parameter(_own(value)))
    for name, value in state["_buffers"].items():
        module.register_buffer(name, None if value is None else _own(value))
    for name, child in state["_modules"].items():
        module.add_module(name, None if child is None else _module(child))
    _check_settings(module)
    return module


def _own(tensor: Tensor) -> Tensor:
    """Contiguous, and apart from the other networks' memory."""
    return tensor.float().flatten().clone().view(tensor.shape)


def generator(pickled: Persistent) -> stylegan2.Generator:
    network = _module(pickled)
    if not isinstance(network, stylegan2.Generator):
        raise _refusal(f"it is a {pickled.class_name}")
    return network
