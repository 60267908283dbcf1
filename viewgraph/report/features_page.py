"""The text and the page of `compare-features`: the paper's figure 1."""

from typing import Any

from viewgraph.core.text import align_columns
from viewgraph.report.html import encode_figure_png, write_html
from viewgraph.storage.paths import StoragePath

# For each key of a comparison: the suffix of its row labels, and its Matplotlib line style.
SERIES = {"alone": ("", "o-"), "with_background": (" + background", ".--")}


def format_feature_comparison(comparison: dict[str, Any]) -> str:
    """Return the dict from `compare_features` as a caption and a table."""
    return "\n".join([_format_caption(comparison), *align_columns(_build_table(comparison))])


def write_features_page(page_path: StoragePath, comparison: dict[str, Any]) -> None:
    """Write the dict from `compare_features` as a page with a plot and a table."""
    write_html(
        page_path,
        "features.html",
        None,
        name="Feature comparison",
        caption=_format_caption(comparison),
        table=_build_table(comparison),
        figure=_plot_precisions(comparison),
    )


def _format_caption(comparison: dict[str, Any]) -> str:
    return (
        "Precision: the fraction of a photo's {top} nearest neighbors that have its category and viewpoint bin. "
        "Labelled photos: {photos:,}. Categories: {categories}. Background photos: {background:,}.".format(**comparison)
    )


def _build_table(comparison: dict[str, Any]) -> list[list[str]]:
    rows = [["viewpoint bins", *map(str, comparison["bins"])]]
    for key, (suffix, _) in SERIES.items():
        for kind, precisions in comparison[key].items():
            rows.append([kind + suffix, *(f"{precision:.1%}" for precision in precisions)])
    return rows


def _plot_precisions(comparison: dict[str, Any]) -> bytes:
    """Return a PNG file with a curve for each row of the table."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    bin_counts = comparison["bins"]
    for key, (suffix, line_style) in SERIES.items():
        for index, (kind, precisions) in enumerate(comparison[key].items()):
            axes.plot(bin_counts, precisions, line_style, color=f"C{index}", label=kind + suffix)
    axes.set(xlabel="viewpoint bins", ylabel=f"precision at {comparison['top']}", xticks=bin_counts, ylim=(0, 1))
    axes.legend(ncols=2, fontsize=8)
    return encode_figure_png(figure)
