"""Puts our code round a function of another library. The start-up hook imports this, so it imports nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Hashable, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])


def transparent(function: Function) -> Function:
    """For a wrapper round a library's code. A warning that the library aims at its caller must pass over our frame, or
    the program's filters would miss it. `warnings` passes over files whose name has both of these words."""
    if hasattr(function.__code__, "replace"):  # From Python 3.8.
        function.__code__ = function.__code__.replace(co_filename="<fusedops, seen as importlib._bootstrap>")
    return function


def around(owner: Any, name: str, function: Callable[..., Any], *given: Hashable) -> None:
    """Make a class's method or a module's function call `function(*given, original, ...)`.

    A second request for the same does nothing, even if the program has put its own `functools.wraps` on top since.
    """
    import functools

    original = getattr(owner, name)
    earlier = getattr(original, "_fusedops_wrappers", ())
    if (function, given) in earlier:
        return
    transparent(function)

    @functools.wraps(original)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*given, original, *args, **kwargs)

    vars(wrapper)["_fusedops_wrappers"] = (*earlier, (function, given))
    if not isinstance(owner, type):
        wrapper.__module__ = owner.__name__  # Where pickle will look for it.
    setattr(owner, name, wrapper)
