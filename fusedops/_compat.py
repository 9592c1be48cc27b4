"""Everything that differs between the supported versions of torch (1.7 and later)."""

from __future__ import annotations

import contextlib
import sys
from types import SimpleNamespace
from typing import Any, Callable, ContextManager

import torch

from fusedops._versions import OLDEST_TORCH, parse_version

TORCH_VERSION = parse_version(torch.__version__)

if TORCH_VERSION < OLDEST_TORCH:
    raise ImportError(
        f"fusedops needs torch 1.7 or later, found {torch.__version__}. `fusedops doctor` has the cure.", name="torch"
    )


def _public_raw_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The private forms skip building Python objects, which would cost more than the launch.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

torch_compile: Callable[..., Any] | None = getattr(torch, "compile", None)


def _never(*_: object) -> bool:
    return False


# Whether a compiler, tracer, dispatch mode or transform is active. Each is false on a torch that lacks the feature.
_compiler = getattr(torch, "compiler", None)
_forward_ad: Any = getattr(torch.autograd, "forward_ad", SimpleNamespace(_current_level=-1))
is_dynamo_tracing: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", _never)
_is_jit_tracing: Callable[[], object] = torch._C._get_tracing_state
has_dispatch_mode: Callable[[], object] = getattr(torch._C, "_len_torch_dispatch_stack", _never)
_has_func_transform: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", _never)
HAS_CUSTOM_OPS = TORCH_VERSION >= (2, 4)
CAN_RECORD_OPS = TORCH_VERSION >= (2, 1)  # For tapes.


def is_transforming() -> object:
    """True under torch.jit.trace, torch.func or forward-mode derivatives."""
    return _is_jit_tracing() or _has_func_transform() or _forward_ad._current_level >= 0


def is_watched() -> object:
    """`is_transforming() or has_dispatch_mode()`, written out because every call asks."""
    return _is_jit_tracing() or _has_func_transform() or _forward_ad._current_level >= 0 or has_dispatch_mode()


def is_exporting() -> bool:
    # In torch 2.7 a strict export tells only the compiler's front end.
    front_end = getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)
    return bool(getattr(_compiler, "is_exporting", _never)() or getattr(front_end, "export", False))


# What torch.compiler.assume_constant_result does, without importing the compiler. Without the mark, some versions
# of the compiler evaluate `is_exporting` as true under torch.compile.
vars(is_exporting)["_dynamo_marked_constant"] = True

# Tensors whose values are not what their memory holds.
is_negated: Callable[[torch.Tensor], bool] = getattr(torch.Tensor, "is_neg", _never)
is_symbolic_zero: Callable[[torch.Tensor], bool] = getattr(torch.Tensor, "_is_zerotensor", _never)
has_storage: Callable[[torch.Tensor], bool] = getattr(torch._C, "_has_storage", lambda x: True)


def intercepts_ops(x: torch.Tensor) -> bool:
    """Whether x is of a subclass that implements each op itself, as fake and distributed tensors do."""
    return getattr(type(x), "__torch_dispatch__", None) is not getattr(torch.Tensor, "__torch_dispatch__", None)


def backward_on_this_thread() -> ContextManager[Any]:
    switch = getattr(torch.autograd, "set_multithreading_enabled", None)
    return contextlib.nullcontext() if switch is None else switch(False)


is_autocasting: Callable[[], bool] = getattr(torch._C, "_is_any_autocast_enabled", torch.is_autocast_enabled)


def without_autocast(x: torch.Tensor) -> ContextManager[Any]:
    if not is_autocasting() or x.device.type not in ("cpu", "cuda"):
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False) if TORCH_VERSION >= (1, 10) else torch.cuda.amp.autocast(False)


CAN_SET_AUTOCAST = TORCH_VERSION >= (1, 11)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if TORCH_VERSION < (2, 4):
        return cuda_autocast_dtype() if device.type == "cuda" else None
    return torch.get_autocast_dtype(device.type) if is_autocasting() and is_autocasting_on(device.type) else None


def autocast_to(dtype: torch.dtype | None, x: torch.Tensor) -> ContextManager[Any]:
    """None turns it off. It keeps no cast weights, which a graph or a tape would take for constants."""
    return without_autocast(x) if dtype is None else torch.autocast(x.device.type, dtype, cache_enabled=False)


def dropout_mask(blank: torch.Tensor, p: float) -> torch.Tensor:
    """True where dropout would keep an element of such a tensor. It draws the same random numbers."""
    if blank.is_cuda and TORCH_VERSION >= (1, 12):
        return torch.native_dropout(blank, p, True)[1]
    return torch.dropout(blank.fill_(1), p, True) != 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the microseconds that it spends on torch.func, for callers that have ruled that out."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def clamp(x: torch.Tensor, low: float, high: float | None = None) -> torch.Tensor:
    """Passes the gradient at exactly the limits, which torch's own does only before 2.14."""
    clamped = x.clamp(low, high)
    return clamped if TORCH_VERSION < (2, 14) else torch.where(clamped == x, x, clamped)


def grid_sample_backward(dy: torch.Tensor, x: torch.Tensor, grid: torch.Tensor, which: int) -> torch.Tensor:
    """The gradient for x (0) or for the grid (1), of bilinear sampling with zero padding and unaligned corners."""
    mask = [[which == 0, which == 1]] if TORCH_VERSION >= (1, 11) else []
    gradient: torch.Tensor = torch.ops.aten.grid_sampler_2d_backward(dy, x, grid, 0, 0, False, *mask)[which]
    return gradient


def compiled_architectures() -> list[str]:
    """Such as sm_90 and compute_90. The public function answers only where a GPU works."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return str(flags or "").split()


def bump_versions(tensors: list[torch.Tensor]) -> None:
    """Tell autograd of a write that it could not see."""
    if TORCH_VERSION >= (2, 6):
        torch.autograd.graph.increment_version(tensors)
    elif TORCH_VERSION >= (2, 1):
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
    else:
        for tensor in tensors:
            tensor.detach().as_strided([0], [1]).zero_()  # An empty view shares the counter, and launches nothing.


def revive(reference: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
    """Follow a weak reference. A tensor that only autograd kept alive must be told that Python owns it again."""
    tensor = reference()
    if tensor is not None and hasattr(tensor, "_fix_weakref"):
        tensor._fix_weakref()
    return tensor


def storage_bytes(x: torch.Tensor) -> int:
    return int(x.untyped_storage().nbytes() if TORCH_VERSION >= (2, 0) else x.storage().size() * x.element_size())


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph. A compiler's trace is not."""
    ask = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
    return ask is not None and not is_dynamo_tracing() and torch.cuda.is_initialized() and bool(ask())


def writing_to(x: torch.Tensor) -> ContextManager[Any]:
    """A tensor that was made in inference mode can be written only there."""
    return torch.inference_mode() if getattr(x, "is_inference", _never)() else contextlib.nullcontext()


def may_synchronize() -> bool:
    """False during a capture, and if the program has asked for a warning or an error at each wait for the GPU."""
    debug_mode = getattr(torch._C, "_cuda_get_sync_debug_mode", int)
    return not (torch.cuda.is_initialized() and (is_capturing() or debug_mode()))


def set_cudnn_benchmark(is_on: bool) -> None:
    """The public switch refuses once a program has frozen torch's flags."""
    torch._C._set_cudnn_benchmark(is_on)


def abandon_capture(device: int, pool: Any) -> None:
    """Tell torch's allocator that a capture which CUDA has cancelled is over. From torch 2.3."""
    private: Any = torch._C
    stop = getattr(private, "_cuda_endAllocateToPool", None) or private._cuda_endAllocateCurrentStreamToPool
    with contextlib.suppress(RuntimeError):  # Some versions have stopped already.
        stop(device, pool)
    if TORCH_VERSION < (2, 14):  # Later, the graph releases its share of the pool itself (pytorch#190348).
        private._cuda_releasePool(device, pool)


def memory_fraction(device: int) -> float | None:
    """What `set_per_process_memory_fraction` has set, if this torch can tell."""
    ask = getattr(torch.cuda, "get_per_process_memory_fraction", None)
    return None if ask is None else float(ask(device))


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN and cuBLAS report it in words of their own, and before torch 1.13 nothing has a class for it."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "unable to find an engine", "valid cuDNN algorithm")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def will_be_used(node: Any) -> bool:
    """From within a backward pass: whether it needs the gradient that goes to this node. From torch 2.0."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It raises for just those leaves whose gradient `torch.autograd.grad` returns.
        return True


def retains_graph() -> bool:
    """From within a backward pass: whether its nodes may run again. An old torch does not tell."""
    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())


count_function_modes: Callable[[], int] = getattr(torch._C, "_len_torch_function_stack", int)


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, such as the one behind `torch.set_default_device`."""
    return [torch._C._get_function_stack_at(index) for index in range(count_function_modes())]


def unowned(x: torch.Tensor) -> torch.Tensor:
    """The same memory, which the allocator may hand out again once x is gone. From torch 2.3."""
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes())
    with torch.inference_mode(False):
        return x.detach().new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())


def allocator_on(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """It takes a shape, strides and a dtype. A GPU must then be the current one, since the function that torch keeps
    for its compiled code skips the dispatcher and its device guard."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return getattr(guards, "_empty_strided_cuda", public) if device.type == "cuda" else public


def has_tensor(storage: torch.UntypedStorage) -> bool:
    """Whether anything but this object uses the memory. From torch 2.3."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A long list of floats takes only a few launches. From torch 2.0."""
    if len(tensors) > 2 and all(tensor.dtype is torch.float32 for tensor in tensors):
        return list(torch._foreach_mul(tensors, 1.0))
    return [tensor.clone() for tensor in tensors]


def has_saved_tensor_hooks() -> bool:
    """Such as those of a checkpoint. From torch 2.0."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)


def tf32_switches() -> tuple[bool, bool]:
    """Whether float32 convolutions, and matrix products, may use TF32."""
    if _precision_of is not None:  # Reading the older switches raises once a program has set these.
        return _precision_of("cuda", "conv") == "tf32", _precision_of("cuda", "matmul") == "tf32"
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


_SWITCH_NAMES = (
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "deterministic_algorithms",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
)
_switch_readers = [getattr(torch._C, f"_get_{name}", _never) for name in _SWITCH_NAMES]


def kernel_switches() -> list[object]:
    """The others that change which kernels run. An old torch lacks the last three."""
    return [read() for read in _switch_readers]


def convolution(x: torch.Tensor, w: torch.Tensor, geometry: tuple[Any, ...], tf32: bool) -> torch.Tensor:
    """torch.convolution without a bias, with the choice of TF32 made for this call and not for the whole process."""
    cudnn = torch.backends.cudnn
    exactly = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    private: Any = torch._convolution
    y: torch.Tensor = private(x, w, None, *geometry, cudnn.benchmark, exactly, cudnn.enabled, tf32)
    return y


def add_wide_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """total += a @ b, with no rounding to the dtype of a and b if that of total is wider."""
    if a.dtype is not total.dtype and a.is_cuda and TORCH_VERSION >= (2, 8) and not torch.version.hip:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


def cuda_autocast_dtype() -> torch.dtype | None:
    if not torch.is_autocast_enabled():
        return None
    if TORCH_VERSION >= (2, 4):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_gpu_dtype() if TORCH_VERSION >= (1, 10) else torch.float16


def has_half_autocast(device_type: str) -> bool:
    return device_type == "cuda" or (device_type == "cpu" and TORCH_VERSION >= (2, 4))


def is_autocasting_on(device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) if TORCH_VERSION >= (2, 4) else torch.is_autocast_enabled()


def is_in_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


AUTOCAST_ALWAYS_CACHES = not hasattr(torch, "set_autocast_cache_enabled")


def set_half_autocast(device_type: str, enabled: bool) -> None:
    """For this thread, with no `with` block. The cache of cast weights is off, since only a block's end empties it."""
    if TORCH_VERSION >= (2, 4):
        torch.set_autocast_dtype(device_type, torch.float16)
        torch.set_autocast_enabled(device_type, enabled)
    else:
        torch.set_autocast_enabled(enabled)
    if not AUTOCAST_ALWAYS_CACHES:
        torch.set_autocast_cache_enabled(not enabled)
    torch.clear_autocast_cache()


# Earlier, torch.nn.SyncBatchNorm runs only inside torch's DistributedDataParallel.
SYNC_BATCH_NORM_STANDS_ALONE = TORCH_VERSION >= (1, 9)


def after_accumulating(parameter: torch.Tensor, hook: Callable[..., None]) -> object:
    """Call `hook` whenever a backward pass has added to `parameter.grad`, for as long as the result is kept."""
    if TORCH_VERSION >= (2, 1):
        return parameter.register_post_accumulate_grad_hook(hook)
    with torch.enable_grad():
        view: Any = parameter.view_as(parameter)
    accumulator = view.grad_fn.next_functions[0][0]
    accumulator.register_hook(hook)
    return accumulator


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: call back when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
