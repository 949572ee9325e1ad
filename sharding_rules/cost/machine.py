"""The hardware that a schedule is made for."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import NamedTuple


class Link(NamedTuple):
    """What joins the devices along a mesh axis.

    Attributes:
        bandwidth: The bytes a second that one device can receive over it.
        latency: The seconds that any collective takes to start.
        hop: The further seconds for each device that a message passes on a ring.
    """

    bandwidth: float
    latency: float
    hop: float = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """One device's speed and memory, and its links to the others. It never changes a type.

    Attributes:
        flops: Its arithmetic in dots and convs, in operations a second.
        memory: Its memory, in bytes.
        memory_bandwidth: In bytes a second.
        link: The link along a mesh axis that stays within a host, or a TPU slice.
        network: The link along an axis that crosses hosts or slices. By default it is `link`.
        host_size: How many consecutive devices `link` joins, for a mesh whose devices do not say.
            None stands for all of them.
        axes: The links of particular mesh axes, by name. They override both of the others.
        name: What reports call it.
    """

    flops: float
    memory: float
    memory_bandwidth: float
    link: Link
    network: Link | None = None
    host_size: int | None = None
    axes: Mapping[str, Link] = dataclasses.field(default_factory=dict, hash=False)
    name: str = "custom"

    def __post_init__(self) -> None:
        for field in ("flops", "memory", "memory_bandwidth"):
            _require(_is_amount(getattr(self, field)), field, "above zero", getattr(self, field))
        _require(isinstance(self.axes, Mapping), "axes", "a dict of Links by axis name", self.axes)
        object.__setattr__(self, "axes", dict(self.axes))
        links = {"link": self.link, "network": self.network or self.link}
        for field, link in (links | {f"axes[{a!r}]": k for a, k in self.axes.items()}).items():
            is_link = isinstance(link, Link) and _is_amount(link.bandwidth)
            is_link = is_link and all(x == 0 or _is_amount(x) for x in link[1:])
            _require(
                is_link, field, "a Link with a bandwidth above zero and no negative time", link
            )
        size = self.host_size
        is_size = size is None or (isinstance(size, int) and size > 0)
        _require(is_size, "host_size", "None or a positive integer", size)

    @staticmethod
    def named(name: str) -> "Machine":
        """One of "v5e", "v5p", "v6e", "a100", "h100", "b200" and "cpu"."""
        if not isinstance(name, str):
            raise TypeError(f'Machine.named takes a name, such as "h100", but got {name!r}.')
        if name.lower() not in _KNOWN:
            raise ValueError(f"Unknown machine {name!r}. The known ones are {', '.join(_KNOWN)}.")
        return _KNOWN[name.lower()]

    @staticmethod
    def of_device(kind: str | None) -> "Machine":
        """The machine for a JAX `device_kind`: by default "v5p", but "h100" for an unknown GPU."""
        text = (kind or "tpu").lower()
        return _KNOWN[next((name for part, name in _DEVICE_KINDS if part in text), "h100")]

    def links(self, sizes: Mapping[str, int], crossing: Collection[str] | None) -> dict[str, Link]:
        """The link of each axis of a mesh. If `crossing` is None, `host_size` says which cross."""
        found, span = {}, 1
        for axis, size in reversed(list(sizes.items())):
            span *= size
            crosses = span > (self.host_size or math.inf) if crossing is None else axis in crossing
            found[axis] = self.axes.get(axis) or (crosses and self.network) or self.link
        return found


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _require(condition: bool, field: str, expected: str, value: object) -> None:
    if not condition:
        raise ValueError(f"A Machine's {field} must be {expected}, but is {value!r}.")


def _chip(
    name: str, tflops: float, gib: float, tbps: float, link: Link, network: float, host: int | None
) -> Machine:
    return Machine(
        name=name,
        flops=tflops * 1e12,
        memory=gib * 2**30,
        memory_bandwidth=tbps * 1e12,
        link=link,
        network=Link(network * 1e9, 2e-5),
        host_size=host,
    )


_KNOWN = {
    machine.name: machine
    for machine in (
        # An axis of a TPU is a ring, on which a device receives from both sides.
        _chip("v5e", 197, 16, 0.82, Link(2 * 45e9, 1e-6, 1e-6), 3.125, None),
        _chip("v5p", 459, 96, 2.46, Link(2 * 90e9, 1e-6, 1e-6), 6.25, None),
        _chip("v6e", 920, 32, 1.64, Link(2 * 90e9, 1e-6, 1e-6), 12.5, None),
        _chip("a100", 312, 80, 2.0, Link(300e9, 1e-5), 25, 8),
        _chip("h100", 990, 80, 3.35, Link(450e9, 1e-5), 50, 8),
        _chip("b200", 2250, 192, 8, Link(900e9, 1e-5), 50, 8),
        # Measured on 8 devices that share 2 cores. They meet for a collective, which is slow.
        Machine(name="cpu", flops=12e9, memory=2**40, memory_bandwidth=7e9, link=Link(2e9, 1e-4)),
    )
}

_DEVICE_KINDS = (
    *(("cpu", "cpu"), ("v5 lite", "v5e"), ("v5e", "v5e"), ("v6", "v6e"), ("tpu", "v5p")),
    *(("a100", "a100"), ("b200", "b200")),
)
