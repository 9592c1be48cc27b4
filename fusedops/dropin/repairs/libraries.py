"""Repairs that give a library back something that it used to accept. Each takes the library's module."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
from typing import Any


def accept_integer_betas(torch: Any) -> None:
    original = torch.optim.Adam.__init__

    def as_floats(betas: Any) -> tuple[Any, ...]:
        return tuple(float(beta) if isinstance(beta, int) else beta for beta in betas)

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if "betas" in kwargs:
            kwargs["betas"] = as_floats(kwargs["betas"])
        elif len(args) > 2:  # After the parameters and the learning rate.
            args = (*args[:2], as_floats(args[2]), *args[3:])
        original(self, *args, **kwargs)

    torch.optim.Adam.__init__ = initialise


def restore_int(numpy: Any) -> None:
    numpy.int = int


def accept_range(utils: Any) -> None:
    original = utils.make_grid  # save_image passes its options on to this.

    @functools.wraps(original)
    def make_grid(*args: Any, **kwargs: Any) -> Any:
        if "range" in kwargs:
            kwargs["value_range"] = kwargs.pop("range")
        return original(*args, **kwargs)

    utils.make_grid = make_grid


def accept_local_rank(torch: Any) -> None:
    """torch.distributed.launch now spells it with a hyphen, and torchrun only sets a variable."""
    if "LOCAL_RANK" not in os.environ:  # Both launchers set it.
        return
    original = argparse.ArgumentParser.parse_known_args

    @functools.wraps(original)
    def parse_known_args(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        action = self._option_string_actions.get("--local_rank")
        if action is not None and self._option_string_actions.setdefault("--local-rank", action) is action:
            action.default = os.environ["LOCAL_RANK"]  # A string default goes through the option's own type.
        return original(self, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign]


def restore_accumulate(torch: Any) -> None:
    vars(torch._utils).setdefault("_accumulate", itertools.accumulate)


def allow_namespace(torch: Any) -> None:
    """A Namespace only holds attributes, so weights_only stays as safe as it was."""
    torch.serialization.add_safe_globals([argparse.Namespace])
