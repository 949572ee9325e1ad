"""The package's warnings and errors, and the units that they speak in."""


class GatherWarning(UserWarning):
    """An op gathers a large array onto every device."""


class MissingRuleWarning(UserWarning):
    """A primitive without a rule runs on whole operands."""


class UntestedJaxWarning(UserWarning):
    """The installed JAX is newer than any that the package was tested with."""


class UnsupportedJaxError(RuntimeError):
    """The installed JAX lacks something that the package hooks into."""


def format_bytes(size: float) -> str:
    """Such as "512 B" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            break
        size /= 1024
    else:
        unit = "TiB"
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"
