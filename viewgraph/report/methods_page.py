"""The page of `compare-methods`: the paper's figures 7 to 10."""

from typing import Any

from viewgraph.instances.gallery import Gallery
from viewgraph.report.html import encode_figure_png, write_html
from viewgraph.report.video_text import build_method_table, format_comparison_warnings, format_compression_statistics
from viewgraph.storage.paths import StoragePath

# The title of each precision-recall plot, and the prefixes of its methods' names.
METHOD_FAMILIES = {
    "Point to point and point to class": ("sift", "nbnn", "local-nbnn"),
    "Image to image and set to set": ("bow", "spm", "video-google", "scspm"),
    "Video": ("tm", "filtering", "set-of-sets"),
    "3D, hybrid and auto": ("2d-3d", "3d-3d", "hybrid", "auto"),
}


def write_methods_page(page_path: StoragePath, gallery: Gallery, comparison: dict[str, Any]) -> None:
    """Write the dict from `compare_methods` as a page with a table, precision-recall curves and histograms."""
    write_html(
        page_path,
        "methods.html",
        None,
        name=gallery.path.name,
        comparison=comparison,
        table=build_method_table(comparison),
        warnings=format_comparison_warnings(comparison),
        compression_lines=format_compression_statistics(comparison),
        figure=_plot_comparison(comparison),
    )


def _plot_comparison(comparison: dict[str, Any]) -> bytes:
    """Return a PNG file with a row of precision-recall plots above a row of histograms."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((14, 6.5), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(3, 2))
    for axes, (title, prefixes) in zip(upper.subplots(1, len(METHOD_FAMILIES)), METHOD_FAMILIES.items(), strict=True):
        axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
        for name, metrics in comparison["methods"].items():
            if name.startswith(prefixes):
                axes.plot(metrics["recall"], metrics["precision"], ".-", markersize=3, label=name)
        if axes.lines:
            axes.legend(fontsize=8)
    histograms = {
        "Keyframes per clip trajectory": comparison["clips"]["track_lengths"],
        "Views per enrolled trajectory": comparison["gallery"]["track_lengths"],
        "Features per 3D point": comparison["gallery"]["features_a_point"],
    }
    for axes, (title, counts) in zip(lower.subplots(1, len(histograms)), histograms.items(), strict=True):
        axes.bar(range(len(counts)), counts, log=any(counts))
        axes.set(title=title, ylabel="count")
    return encode_figure_png(figure)
