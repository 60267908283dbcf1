"""The summary that `build` and `assign` print, and its warnings about anchors."""

from typing import Any

from viewgraph.images.notes import format_notes
from viewgraph.report.model_page import ANCHOR_TEMPLATE_FILE_NAME, read_images_to_label
from viewgraph.report.text import format_name_list
from viewgraph.storage.model import Model
from viewgraph.storage.versions import REPORT_FILE_NAME

MAX_LISTED_ANCHOR_COUNT = 10


def format_anchor_warnings(angles: dict[str, Any], sources: dict[int, str]) -> list[str]:
    """Return warnings for a manifest's `angles`. `sources` has the name of each anchor still in the input, by id."""

    def format_anchor_names(key: str) -> str:
        names = sorted(repr(sources[image_id]) for image_id in angles.get(key, []) if image_id in sources)
        return format_name_list(names, MAX_LISTED_ANCHOR_COUNT)

    warnings = []
    corrections = [text for key, text in (("mirrored", "mirrored"), ("swapped", "turned by 180°")) if angles[key]]
    if corrections:
        warnings.append(f"All azimuths were {' and '.join(corrections)}, to agree with the anchors or the text model.")
    if angles["from"] == "anchors":
        warnings.append("The built-in azimuth estimator disagreed with the anchors, so one fitted to them replaced it.")
    if names := format_anchor_names("disagreeing_anchors"):
        warnings.append(
            f"These anchors disagree with the model, and changed only their own photos: {names}. "
            "If the whole model is wrong, give 8 or more anchors on typical photos from all sides."
        )
    if names := format_anchor_names("unreadable_anchors"):
        warnings.append(f"These anchors were ignored because their photos are unreadable: {names}.")
    return warnings


def format_model_summary(model: Model) -> str:
    """Return the counts, the warnings and the report's path of `model`, as lines of text."""
    counts = model.manifest["counts"]
    status_counts = ", ".join(f"{count:,} {status}" for status, count in counts["status"].items())
    lines = [f"{counts['photos']:,} photos: {status_counts}.", *format_notes(model.manifest)]
    if model.has_graph:
        path_counts = ", ".join(f"{count} {method}" for method, count in counts["paths"].items()) or "none"
        lines.append(f"View graph: {counts['nodes']:,} nodes and {counts['edges']:,} edges. Paths: {path_counts}.")
    lines.append(_format_azimuth_status(model.manifest["angles"]))
    lines += model.manifest.get("anchor_warnings", [])
    if rows := read_images_to_label(model):
        template_path = model.path / ANCHOR_TEMPLATE_FILE_NAME
        lines.append(f"To raise the confidence, label these photos in {template_path} and pass it as --anchors:")
        lines += [f"  {row['source']!r}" for row in rows]
    lines.append(f"Report: {model.path / REPORT_FILE_NAME}")
    return "\n".join(lines)


def _format_azimuth_status(angles: dict[str, Any] | None) -> str:
    if not angles:
        return "No azimuths. To get them, build with --category NOUN (such as car) or --anchors CSV."
    if angles["doubts"]:
        return f"Confidence in the azimuths is low: {'; '.join(angles['doubts'])}."
    return "Azimuths are in degrees: 0 is the front view, and at 90 the object faces the image's left."
