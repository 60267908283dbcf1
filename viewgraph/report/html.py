"""Rendering of HTML pages. A page is one self-contained file, which runs only its own script and loads nothing."""

import base64
import hashlib
import io
from typing import Any

import jinja2

from viewgraph.core.errors import UserError
from viewgraph.storage.paths import StoragePath, to_storage_path, wrap_io_errors, write_atomically
from viewgraph.storage.versions import can_replace_page

MAX_TEXT_LENGTH = 120  # characters that the filter `short` keeps


def write_html(page_path: StoragePath, template_name: str, script_name: str | None, **context: object) -> None:
    """Render the template `template_name` with the variables in `context`, and write it to `page_path`.

    The template also gets `script`, the text of the file `script_name`, and `script_hash`, with which its
    Content-Security-Policy allows that script alone. An undefined variable raises an error.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(base64=_encode_base64, jpeg=_encode_jpeg_url, number="{:,}".format, short=_shorten_text)
    script = environment.get_template(script_name).render() if script_name else ""
    script_hash = _encode_base64(hashlib.sha256(script.encode()).digest())
    html = environment.get_template(template_name).render(script=script, script_hash=script_hash, **context)
    with wrap_io_errors(f"write {page_path}"):
        write_atomically(page_path, html)


def encode_figure_png(figure: Any) -> bytes:
    """Return the Matplotlib `figure` as a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def check_page_path(path: str | StoragePath) -> StoragePath:
    """Return `path` as a StoragePath. Raise UserError if it is an existing file that is not a viewgraph page.

    This keeps a mistake such as `--report clip.mp4` from overwriting the user's file.
    """
    page_path = to_storage_path(path)
    with wrap_io_errors(f"write {path}"):
        if not can_replace_page(page_path):
            raise UserError(f"{path} exists and is not a viewgraph report, so it is left alone.")
    return page_path


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _encode_jpeg_url(content: bytes) -> str:
    return "data:image/jpeg;base64," + _encode_base64(content)


def _shorten_text(text: str) -> str:
    """Return the last MAX_TEXT_LENGTH characters of `text`, which for a path include the file name."""
    return text if len(text) <= MAX_TEXT_LENGTH else "…" + text[-MAX_TEXT_LENGTH:]
