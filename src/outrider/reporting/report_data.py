"""The data that a report shows for one run or search."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outrider.storage.visit_map import VisitMap


@dataclass
class ReportData:
    name: str
    result: dict[str, Any]  # `result.json` or `found.json`; partial for an unfinished run
    metrics: list[dict[str, Any]]  # the records of `metrics.jsonl`
    visits: VisitMap | None = None
    animation: bytes = field(default=b"", repr=False)  # WebP
    caption: str = ""  # the animation's caption, or the reason that it is missing

    @property
    def is_search(self) -> bool:
        return "score" in self.result

    @property
    def is_target_met(self) -> bool | None:
        """Whether the target was met, or None if there is no target."""
        return self.result.get("reached" if self.is_search else "solved")

    @property
    def steps(self) -> int:
        return int(self.get_latest("steps") or 0)

    def get_latest(self, name: str) -> Any:
        return self.result.get(name, self.metrics[-1].get(name) if self.metrics else None)

    def get_series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return (steps, values) from the metrics records that contain `name`."""
        pairs = [
            (record["steps"], record[name])
            for record in self.metrics
            if record.get(name) is not None
        ]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        return steps, values


def format_count(count: float) -> str:
    """Format a count with a k or M suffix, for example 40,123 as "40k"."""
    for unit, magnitude in (("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * magnitude:
            decimal_count = 1 if count < 9.95 * magnitude else 0
            return f"{count / magnitude:.{decimal_count}f}".removesuffix(".0") + unit
    return f"{count:.0f}"
