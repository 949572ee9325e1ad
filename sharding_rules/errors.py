"""The package's warnings and errors, and the units that they speak in."""


class GatherWarning(UserWarning):
    """An op gathers a large array onto every device."""


class MissingRuleWarning(UserWarning):
    """A primitive without a rule runs on whole operands."""


class MemoryWarning(UserWarning):
    """A program is expected to need more memory than the machine's devices have."""


class ScheduleWarning(UserWarning):
    """A program could not be scheduled as a whole, so each op runs as it is typed."""


class UntestedJaxWarning(UserWarning):
    """The installed JAX is newer than any that the package was tested with."""


class UnsupportedJaxError(RuntimeError):
    """The installed JAX lacks something that the package hooks into."""


class ScheduleError(RuntimeError):
    """The processes of a job might not run the same collectives, and so would hang."""


class DoesNotFitError(ValueError):
    """`suggest` found no shardings that keep a program within the limit on memory."""


def format_seconds(seconds: float) -> str:
    """Such as "1.25 s" or "310 us"."""
    unit, scale = next(
        ((u, s) for u, s in (("s", 1), ("ms", 1e3)) if seconds * s >= 1), ("us", 1e6)
    )
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_flops(flops: float) -> str:
    """Such as "20.7 TFLOP"."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while flops >= 1000 and len(prefixes) > 1:
        flops = flops / 1000
        prefixes = prefixes[1:]
    return f"{float(f'{flops:.3g}'):g} {prefixes[0]}FLOP"


def format_bytes(size: float) -> str:
    """Such as "512 B" or "1.5 MiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while size >= 1024 and len(units) > 1:
        size = size / 1024
        units = units[1:]
    return f"{size:.1f}".removesuffix(".0") + f" {units[0]}"
