"""Every form of known.txt that is more than known to be harmless."""

from __future__ import annotations

from fusedops.networks import augmentation, dense, discriminators, rosinality, stylegan2, stylegan3
from fusedops.networks.methods import Method

_METHODS: dict[str, Method] = {
    form: method
    for family in (augmentation, dense, discriminators, rosinality, stylegan2, stylegan3)
    for form, method in family.METHODS.items()
}
_AS_WRITTEN = Method()


def method_of(form: str | None) -> Method:
    return _METHODS.get(form or "", _AS_WRITTEN)
