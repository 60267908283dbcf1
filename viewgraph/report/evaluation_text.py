"""The text that `evaluate` prints."""

from typing import Any

LABEL_WIDTH = 8  # of the first column


def format_evaluation(metrics: dict[str, Any]) -> str:
    """Return the dict from `evaluate` as lines of text."""
    lines = _format_header(metrics)
    for method, ordering in metrics["ordering"].items():
        lines.append(method.ljust(LABEL_WIDTH) + _format_ordering(ordering, show_coverage=method != "spin"))
    if metrics["azimuth"]:
        lines += _format_azimuth_metrics(metrics["azimuth"])
    return "\n".join(lines)


def _format_header(metrics: dict[str, Any]) -> list[str]:
    if metrics["estimated"]:
        return [
            f"Estimates: the {metrics['labelled']:,} photos on paths use the label of their nearest reference photo.",
            "Transferred labels are noisy, so the true accuracy is usually higher.",
        ]
    lines = [f"{metrics['labelled']:,} of {metrics['photos']:,} photos have labels."]
    if metrics["unmatched_labels"]:
        lines.append(f"Labels that match no photo or repeat another label: {metrics['unmatched_labels']:,}.")
    return lines


def _format_ordering(ordering: dict[str, Any], show_coverage: bool) -> str:
    if not ordering["pairs"]:
        return "no labelled pairs"
    template = (
        "{accuracy:.1%} of {pairs} adjacent pairs correctly ordered (95% CI {interval[0]:.0%} to {interval[1]:.0%}), "
        "median true step {median_step:.1f}°; "
        "{paths} paths of {shortest} to {longest} photos (median {median_length:g})"
    )
    if show_coverage:
        template += ", covering {node_coverage:.0%} of the nodes"
    return template.format(**ordering)


def _format_azimuth_metrics(metrics: dict[str, Any]) -> list[str]:
    template = (
        "{within_30:.1%} within 30° ({balanced_within_30:.1%} averaged over sides), median error {median_error:.1f}°; "
        "{without_azimuth} excluded photos count as errors"
    )
    lines = ["azimuth".ljust(LABEL_WIDTH) + template.format(**metrics)]
    subsets = {f"confidence above {row['above']}": row for row in metrics["by_confidence"]}
    subsets |= {f"the most confident {row['share']:.0%}": row for row in metrics["most_confident"]}
    for name, row in subsets.items():
        if row["photos"]:
            lines.append(" " * LABEL_WIDTH + f"{name}: {row['within_30']:.1%} of {row['photos']:,} photos")
    return lines
