"""Skip counts and warnings about a job's input, for its summary and manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from viewgraph.core.text import escape_unprintable

MAX_WARNING_COUNT = 50


@dataclass
class InputNotes:
    skipped: Counter[str] = field(default_factory=Counter)  # file counts, by extension or by another cause
    warnings: list[str] = field(default_factory=list)

    def add_warning(self, message: str) -> None:
        if len(self.warnings) < MAX_WARNING_COUNT and message not in self.warnings:
            self.warnings.append(message)

    def update(self, other: InputNotes) -> None:
        self.skipped.update(other.skipped)
        for message in other.warnings:
            self.add_warning(message)

    def to_dict(self) -> dict[str, Any]:
        return {"skipped": dict(sorted(self.skipped.items())), "warnings": sorted(self.warnings)}


def format_counts(counts: Mapping[str, int], limit: int = 12) -> str:
    """Format the `limit` largest `counts` as `3 .txt, 1 hidden`, followed by the sum of the others."""
    sorted_counts = Counter(counts).most_common()
    entries = sorted_counts[:limit]
    if other_counts := sorted_counts[limit:]:
        entries.append(("other", sum(count for _, count in other_counts)))
    return ", ".join(f"{count:,} {name}" for name, count in entries)


def format_notes(notes: Mapping[str, Any]) -> list[str]:
    """Return summary lines for the keys `skipped` and `warnings` of `notes`, both optional."""
    skipped_lines = [f"Skipped: {format_counts(notes['skipped'])}."] if notes.get("skipped") else []
    return [escape_unprintable(line) for line in (*skipped_lines, *notes.get("warnings", []))]
