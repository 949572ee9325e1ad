"""The hardware that a schedule is made for."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sharding_rules.cost import chips, measuring, pool
from sharding_rules.cost.links import Levels, Link, Network, Torus

if TYPE_CHECKING:
    from jax.sharding import Mesh

RATES = {
    "8bit": None, "fp8": "8bit", "int8": "8bit",
    "float32": None, "high": "float32", "highest": "high", "float64": "highest",
}  # fmt: skip
"""The kinds of arithmetic other than 16-bit products, each with the one whose rate it has if a
machine states none for it."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Machine:
    """One device's speed and memory, and its links to the others. It never changes a type.

    It prints as the Python that makes it.

    Attributes:
        flops: Its peak arithmetic in bf16 dots and convs, in operations a second.
        memory: Its memory, in bytes.
        memory_bandwidth: In bytes a second.
        link: The link along a mesh axis that stays within a host, or a TPU slice.
        network: The link along an axis that crosses hosts or slices. By default it is `link`.
        host_size: How many consecutive devices `link` joins, for a mesh whose devices do not say.
            None stands for all of them.
        axes: The links of particular mesh axes, by name. They override both of the others.
        name: What reports call it.
        efficiency: The share of `flops` that it reaches.
        memory_efficiency: The share of `memory_bandwidth` that it reaches.
        rates: As multiples of `flops`, its peak in "float32" at the default precision, at "high"
            and at "highest", and in "float64"; one that is left out is the one before. Also its
            peak in "fp8" and in "int8", or in "8bit" for both.
        trip_seconds: What each trip of a loop takes to start.
        overlap: The share of a collective's time that arithmetic hides, where it can.
        overlap_flags: The `XLA_FLAGS` that it needs for that, if they are off by default.
        fragmentation: The part by which its compiler's heap exceeds the temporary values in it.
        has_pool: Whether a program gets only JAX's pool, as on a GPU. That is 75% of `memory`,
            unless `XLA_CLIENT_MEM_FRACTION` says otherwise.
        torus: The shape of a TPU's slice. None stands for a switch.
        host_link: The link to host memory. By default it is `link`.
        host_memory: One device's share of that memory, in bytes; None if it is not known.
        stands_in_for: The `device_kind` of an unknown device that it is taken for.
    """

    flops: float
    memory: float
    memory_bandwidth: float
    link: Link
    network: Link | None = None
    host_size: int | None = None
    axes: Mapping[str, Link] = dataclasses.field(default_factory=dict, hash=False)
    name: str = "custom"
    efficiency: float = 1
    memory_efficiency: float = 1
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    trip_seconds: float = 0
    overlap: float = 0
    overlap_flags: str = ""
    fragmentation: float = 0
    has_pool: bool = False
    torus: Torus | None = None
    host_link: Link | None = None
    host_memory: float | None = None
    stands_in_for: str | None = None

    def __post_init__(self) -> None:
        def require(condition: bool, field: str, expected: str) -> None:
            _require(condition, field, expected, getattr(self, field))

        for field in ("flops", "memory", "memory_bandwidth"):
            require(_is_amount(getattr(self, field)), field, "above zero")
        for field in ("efficiency", "memory_efficiency"):
            require(_is_amount(getattr(self, field), 1), field, "above zero and at most 1")
        for field in ("overlap", "fragmentation"):
            share = getattr(self, field)
            require(share == 0 or _is_amount(share, 1), field, "from 0 to 1")
        require(
            self.host_memory is None or _is_amount(self.host_memory), "host_memory", "above zero"
        )
        is_time = self.trip_seconds == 0 or _is_amount(self.trip_seconds)
        require(is_time, "trip_seconds", "zero or more")
        require(isinstance(self.overlap_flags, str), "overlap_flags", "a string")
        require(isinstance(self.axes, Mapping), "axes", "a dict of Links by axis name")
        are_rates = isinstance(self.rates, Mapping) and set(self.rates) <= set(RATES)
        are_rates = are_rates and all(map(_is_amount, self.rates.values()))
        require(are_rates, "rates", f"a dict from some of {tuple(RATES)} to numbers above zero")
        for field in ("axes", "rates"):
            object.__setattr__(self, field, dict(getattr(self, field)))
        links = {
            name: getattr(self, name) or self.link for name in ("link", "network", "host_link")
        }
        for field, link in (links | {f"axes[{a!r}]": k for a, k in self.axes.items()}).items():
            is_link = isinstance(link, Link) and _is_amount(link.bandwidth)
            is_link = is_link and all(x == 0 or _is_amount(x) for x in link[1:])
            _require(
                is_link, field, "a Link with a bandwidth above zero and no negative time", link
            )
        size = self.host_size
        torus = self.torus
        require(size is None or _is_count(size), "host_size", "None or a positive integer")
        is_torus = isinstance(torus, Torus) and all(map(_is_count, torus))
        require(torus is None or is_torus, "torus", "None or a Torus of positive integers")

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)
        given = ((f.name, v) for f in fields if (v := getattr(self, f.name)) not in (f.default, {}))
        return "".join(["Machine(\n", *(f"    {name}={value!r},\n" for name, value in given), ")"])

    @staticmethod
    def named(name: str) -> "Machine":
        """Returns a built-in machine, such as "h100" or "v5p". An unknown name lists them all."""
        if not isinstance(name, str):
            raise TypeError(f'Machine.named takes a name, such as "h100", but got {name!r}.')
        if name.lower() not in _KNOWN:
            raise ValueError(f"Unknown machine {name!r}. The known ones are {', '.join(_KNOWN)}.")
        return _KNOWN[name.lower()]

    @staticmethod
    def of_device(kind: str | None) -> "Machine":
        """Returns the machine for a JAX `device_kind`, or one that stands in; "v5p" for None."""
        name, is_known = chips.of_kind(kind) if kind else ("v5p", True)
        return _KNOWN[name] if is_known else dataclasses.replace(_KNOWN[name], stands_in_for=kind)

    @staticmethod
    def measure(mesh: "Mesh", *, progress: bool = True) -> "Machine":
        """Times products, copies, loops and each axis's collectives on a mesh's devices.

        It takes under a minute. Every process must call it, and all get the same machine. What it
        does not time, such as the link to host memory, has the built-in machine's figure.

        Args:
            mesh: A mesh of real devices.
            progress: Whether the first process draws a progress bar on `stderr`.
        """
        figures = measuring.figures(mesh, progress)
        kind = mesh.devices.flat[0].device_kind
        nominal = Machine.of_device(kind)
        rates = {k: v for k, v in nominal.rates.items() if k in ("fp8", "int8")}
        rates |= figures.pop("rates")
        # The times are of real collectives, so no model of a torus is laid over them.
        figures |= {"efficiency": 1, "memory_efficiency": 1, "torus": None, "stands_in_for": None}
        return dataclasses.replace(nominal, **figures, rates=rates, name=f"{kind}, measured")

    @property
    def usable_memory(self) -> float:
        """The bytes that a program can have."""
        return self.memory * (pool.fraction() if self.has_pool else 1)

    def rate(self, kind: str | None) -> float:
        """Returns the operations a second that it reaches in one of `RATES`, or else in bf16."""
        while kind and kind not in self.rates:
            kind = RATES[kind]
        share = self.rates[kind] if kind else 1
        return self.flops * self.efficiency * share

    def network_of(self, sizes: Mapping[str, int], slices: Mapping[str, int] | None) -> Network:
        """Returns the links of a mesh.

        `slices` says how many hosts or slices each axis crosses. If it is None, `host_size` does.
        """
        levels: dict[str, Levels] = {}
        room = self.host_size or math.prod(sizes.values())
        for axis, size in reversed(list(sizes.items())):
            near = max(n for n in range(1, min(size, room) + 1) if size % n == 0)
            room = room // size or 1
            near = near if slices is None else max(size // slices[axis], 1)
            both = [(self.link, near), (self.network or self.link, size // near)]
            levels[axis] = [(self.axes[axis], size)] if axis in self.axes else both
        return Network(levels, self.torus, self.link)


def _is_amount(value: object, most: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) <= most and math.isfinite(value)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _require(condition: bool, field: str, expected: str, value: object) -> None:
    if not condition:
        raise ValueError(f"A Machine's {field} must be {expected}, but is {value!r}.")


_KNOWN = {name: Machine(name=name, **figures) for name, figures in chips.CHIPS.items()}
