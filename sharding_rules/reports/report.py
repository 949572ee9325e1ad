"""What `explain` returns."""

import shutil
from typing import Any

from sharding_rules.reports import page, text
from sharding_rules.reports.rows import Summary


class Report(Summary):
    """What moves in a program, the costliest op first. All sizes are bytes per device.

    It prints as a table, and shows in a notebook as HTML.
    """

    def to_text(self, width: int | None = None, limit: int | None = 20) -> str:
        """The table, in `width` columns or the terminal's, with at most `limit` rows."""
        return text.render(self, width or shutil.get_terminal_size((100, 24)).columns, limit)

    def to_html(self) -> str:
        """A fragment of HTML that loads nothing and runs nothing."""
        return page.render(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `json.dumps` takes."""
        return {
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
