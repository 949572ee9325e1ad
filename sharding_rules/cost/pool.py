"""The part of a GPU's memory that JAX gives to programs."""

import os

VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
"""Either sets it. JAX refuses both at once."""

DEFAULT = 0.75


def fraction() -> float:
    """Returns it, as the environment has it now."""
    for name in VARIABLES:
        if text := os.environ.get(name):
            return _valid(name, text)
    return DEFAULT


def _valid(name: str, text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):  # above 1, JAX uses unified memory
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number above zero, such as 0.9, but is {text!r}.")
