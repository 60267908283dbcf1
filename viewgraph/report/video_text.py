"""The text that `enroll`, `recognize` and `compare-methods` print."""

from typing import Any

from viewgraph.core.text import align_columns, escape_unprintable
from viewgraph.images.notes import format_notes
from viewgraph.instances.gallery import Gallery
from viewgraph.instances.results import Recognition, Sighting
from viewgraph.report.text import format_name_list
from viewgraph.storage.versions import REPORT_FILE_NAME

MAX_LISTED_COUNT = 30  # of warnings, and of the object names on one line
OUTCOME_COLUMNS = ["top", "accepted", "wrong", "rejected"]


def format_gallery_summary(gallery: Gallery) -> str:
    """Return the counts, the latest changes, the warnings and the report's path of `gallery`, as lines of text."""
    view_count = sum(record["views"] for record in gallery.objects)
    cloud_count = sum(record["points"] > 0 for record in gallery.objects)
    lines = [f"{len(gallery.objects):,} objects in {view_count:,} views; {cloud_count:,} have a point cloud."]
    for change, names in gallery.changes.items():
        if names:
            lines.append(f"{change.capitalize()}: {format_name_list(names, MAX_LISTED_COUNT)}.")
    lines += format_notes(gallery.notes)
    warnings = _format_gallery_warnings(gallery)
    lines += [f"  {warning}" for warning in warnings[:MAX_LISTED_COUNT]]
    if len(warnings) > MAX_LISTED_COUNT:
        lines.append(f"  and {len(warnings) - MAX_LISTED_COUNT:,} more, in the report")
    lines.append(f"Report: {gallery.path / REPORT_FILE_NAME}")
    return "\n".join(map(escape_unprintable, lines))


def format_enrollment_failures(gallery: Gallery) -> list[str]:
    """Return a line for each object that the last enrollment could not add or update."""
    return [
        f"{name}: {'left as it was' if name in gallery.names else 'NOT ENROLLED'}; {reason}"
        for name, reason in gallery.failed.items()
    ]


def format_sightings(sightings: list[Sighting]) -> str:
    return ", ".join(f"{sighting.object} at {_format_time_range(sighting)}" for sighting in sightings)


def format_recognition(result: Recognition) -> str:
    """Return one line with the clip's path, the recognized object and any error."""
    parts = []
    if result.object:
        parts += [f"{result.object} (score {result.score:.3g})", format_sightings(result.sightings)]
    elif result.best:
        parts.append(f"no match (best candidate {result.best}, score {result.score:.3g})")
    elif not result.error:
        parts.append("no match")
    if result.error:
        parts.append(f"unreadable: {result.error}")
    return escape_unprintable(f"{result.clip}: {'; '.join(parts)}")


def format_method_comparison(comparison: dict[str, Any]) -> str:
    """Return the dict from `compare_methods` as a table, followed by descriptor statistics and warnings."""
    lines = [
        *align_columns(build_method_table(comparison)),
        "",
        *format_compression_statistics(comparison),
        *format_comparison_warnings(comparison),
    ]
    return "\n".join(map(escape_unprintable, lines))


def build_method_table(comparison: dict[str, Any]) -> list[list[str]]:
    """Return a header row, a row with the number of clips that each column counts from, and a row for each method."""
    clip_counts = [*comparison["nuisances"].values(), *[comparison["known"]] * 3, comparison["unknown"]]
    rows = [["method", *comparison["nuisances"], *OUTCOME_COLUMNS, "AP", "s/clip"], ["out of", *clip_counts, "", ""]]
    for name, metrics in comparison["methods"].items():
        counts = [*metrics["top_by_nuisance"].values(), *(metrics[column] for column in OUTCOME_COLUMNS)]
        rows.append([name, *counts, f"{metrics['average_precision']:.2f}", f"{metrics['seconds_a_clip']:.2f}"])
    return [list(map(str, row)) for row in rows]


def format_compression_statistics(comparison: dict[str, Any]) -> list[str]:
    """Return lines on how far averaging over trajectories, or over 3D points, reduces the number of descriptors."""
    gallery_counts = comparison["gallery"]
    lines = [
        f"Gallery: {_format_trajectory_statistics(gallery_counts)}",
        f"Gallery in 3D: {_format_point_statistics(gallery_counts)}",
    ]
    if comparison["clips"]["descriptors"]:
        lines.append(f"Clips: {_format_trajectory_statistics(comparison['clips'])}")
    return lines


def format_comparison_warnings(comparison: dict[str, Any]) -> list[str]:
    """Return a line for each skipped method and each unreadable clip."""
    return [f"{name}: {reason}" for name, reason in (comparison["skipped"] | comparison["unreadable"]).items()]


def _format_gallery_warnings(gallery: Gallery) -> list[str]:
    warnings = format_enrollment_failures(gallery)
    for record in gallery.objects:
        if record["confused_with"]:
            warnings.append(f"{record['name']}: easily confused with {', '.join(record['confused_with'])}")
    warnings += [f"{record['name']}: {doubt}" for record in gallery.objects for doubt in record["doubts"]]
    return warnings


def _format_time_range(sighting: Sighting) -> str:
    return f"{sighting.start:.1f} s" if sighting.start == sighting.end else f"{sighting.start:.1f}–{sighting.end:.1f} s"


def _format_trajectory_statistics(counts: dict[str, Any]) -> str:
    descriptor_count = max(counts["descriptors"], 1)
    mean_length = counts["in_trajectories"] / max(counts["trajectories"], 1)
    return (
        f"{counts['descriptors']:,} descriptors; {counts['in_trajectories'] / descriptor_count:.1%} are in "
        f"trajectories (mean length {mean_length:.1f}); averaging each trajectory leaves "
        f"{counts['trajectories'] / descriptor_count:.1%}."
    )


def _format_point_statistics(counts: dict[str, Any]) -> str:
    descriptor_count = max(counts["descriptors"], 1)
    mean_feature_count = counts["in_3d_points"] / max(sum(counts["features_a_point"]), 1)
    return (
        f"{counts['in_3d_points'] / descriptor_count:.1%} as many descriptors are in 3D points "
        f"(mean {mean_feature_count:.1f} per point); averaging and selecting points leaves "
        f"{counts['averaged_3d_points'] / descriptor_count:.1%}."
    )
