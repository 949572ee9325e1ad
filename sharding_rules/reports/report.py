"""What `explain` returns."""

import shutil

from sharding_rules.reports import page, text
from sharding_rules.reports.estimate import Estimate
from sharding_rules.reports.repeated_work import Repeat
from sharding_rules.reports.rewritten import Rewritten
from sharding_rules.reports.rows import Summary
from sharding_rules.reports.scopes import Scope


class Report(Summary):
    """What a program costs, and what moves in it. Every figure is for one device.

    It prints as a table, and shows in a notebook as HTML.
    """

    @property
    def seconds(self) -> float:
        """The time of one run on the machine: `arithmetic_seconds` and `communication_seconds`."""
        return self._estimate.time.total

    @property
    def arithmetic_seconds(self) -> float:
        return self._estimate.time.arithmetic

    @property
    def communication_seconds(self) -> float:
        """The communication that is exposed, with that to and from host memory."""
        return self._estimate.time.communication

    @property
    def hidden_seconds(self) -> float:
        """The further communication that arithmetic hides."""
        return self._estimate.hidden

    @property
    def mfu(self) -> float:
        """The share of the machine's peak that goes to products, each counted once."""
        return self._estimate.mfu

    @property
    def host_bytes(self) -> int:
        """The most host memory in use at once."""
        return self._estimate.host_bytes

    @property
    def caveats(self) -> list[str]:
        """What the estimate does not know, and what else may mislead, a sentence each."""
        return list(self._estimate.caveats)

    @property
    def rewrites(self) -> list[Rewritten]:
        """The rewrites that were taken, and with its `obstacle` each that might have saved much."""
        return list(self._estimate.rewrites)

    @property
    def by_scope(self) -> list[Scope]:
        """The traffic, time and memory of each `jax.named_scope`, the slowest first."""
        return list(self._estimate.by_scope)

    @property
    def flops(self) -> float:
        return self._estimate.flops

    @property
    def repeated_share(self) -> float:
        """The part of `flops` that is spent because several devices do the same work."""
        return self._estimate.repeated

    @property
    def repeats(self) -> list[Repeat]:
        """The chief reasons for `repeated_share`, each with an op and its line."""
        return list(self._estimate.repeats)

    @property
    def peak_bytes(self) -> int:
        """The most memory in use at once, arguments included."""
        return self._estimate.peak_bytes

    @property
    def fits(self) -> bool:
        """Whether `peak_bytes` is within `memory_limit`, and the host has `host_bytes`."""
        return self._estimate.fits

    @property
    def memory_limit(self) -> float:
        """The bytes that a device may hold: the mode's limit, or all that JAX gives a program."""
        return self._estimate.limit

    @property
    def fitting(self) -> list[str]:
        """Sentences on what was done to make the program fit, and on what else could be."""
        return list(self._estimate.fitting)

    @property
    def _estimate(self) -> Estimate:
        if self.estimate is None:
            raise AttributeError("A Report that was made from rows alone has no estimate.")
        return self.estimate

    def to_text(self, width: int | None = None, limit: int | None = 20) -> str:
        """The table, in `width` columns or the terminal's, with `limit` entries a section."""
        return text.render(self, width or shutil.get_terminal_size((100, 24)).columns, limit)

    def to_html(self) -> str:
        """A fragment of HTML that loads nothing and runs nothing."""
        return page.render(self)

    def to_dict(self) -> dict[str, object]:
        """Plain data, which `json.dumps` takes."""
        return {
            **(self.estimate.to_dict() if self.estimate else {}),
            "causes": [{**cause._asdict(), "spec": list(cause.spec)} for cause in self.causes],
            "total_bytes": self.total_bytes,
            "by_axis": self.by_axis,
            "by_collective": self.by_collective,
            "rows": [row.to_dict() for row in self.rows],
            "compiled": self.compiled and self.compiled.to_dict(),
        }

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()
