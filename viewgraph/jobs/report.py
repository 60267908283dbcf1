"""The command `report`."""

from viewgraph.report.html import check_page_path
from viewgraph.report.model_page import write_anchor_template, write_model_page
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath, wrap_io_errors
from viewgraph.storage.versions import REPORT_FILE_NAME


def write_report(model: Model | str | StoragePath) -> StoragePath:
    """Write `report.html` in the directory of `model`, and return its path."""
    model = to_model(model)
    with wrap_io_errors(f"write the report of {model.path}"):
        check_page_path(model.path / REPORT_FILE_NAME)
        write_model_page(model, model.path)
        write_anchor_template(model)
    return model.path / REPORT_FILE_NAME
