"""Whether calls that need a gradient, and discriminators, are accelerated too."""

from __future__ import annotations

import os

NAME = "FUSEDOPS_ACCELERATE_TRAINING"
IS_OFF = f"{NAME} is off"


def is_on() -> bool:
    return os.environ.get(NAME, "").strip().lower() not in ("0", "off", "no", "false")


def is_needed_for(form: str) -> bool:
    return form.startswith(("discriminator.", "training."))
