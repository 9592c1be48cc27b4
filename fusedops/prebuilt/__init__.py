"""Who answers a program's request to compile an extension. Private, and limited to the standard library.

A provider is a function of a `Request`. It returns an `Offer` if it has the extension ready, a `Refusal` if it has an
extension of that name that does not fit, and None if the request is none of its business. The drop-in and
`fusedops scan` both go through `ask`, so a provider that is registered here serves both.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence, Union


class Request(NamedTuple):
    name: str
    sources: Sequence[Path]
    options: Mapping[str, Any] | None = None  # The loader's other arguments (see keys.py), or None if they are unknown.


class Offer(NamedTuple):
    load: Callable[[], Any]  # Not called by `scan`, which must not import torch to get an answer.
    notes: Sequence[str] = ()  # How the sources differ, if the user has chosen to trust them.


class Refusal(NamedTuple):
    reasons: Sequence[str]
    advice: str


Provider = Callable[[Request], Optional[Union[Offer, Refusal]]]

_providers: list[Provider] = []


def register(provider: Provider, first: bool = False) -> None:
    if provider not in _providers:
        _providers.insert(0 if first else len(_providers), provider)


def ask(request: Request) -> Offer | Refusal | None:
    """The first offer. Failing that, the first refusal, with the reasons of them all."""
    refusal: Refusal | None = None
    for provider in list(_providers):
        answer = provider(request)
        if isinstance(answer, Offer):
            return answer
        if answer is not None:
            refusal = answer if refusal is None else refusal._replace(reasons=[*refusal.reasons, *answer.reasons])
    return refusal
