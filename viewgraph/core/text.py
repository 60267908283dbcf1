"""Format plain text for a terminal."""


def align_columns(rows: list[list[str]]) -> list[str]:
    """Return a line for each of `rows`, with the first column aligned left and the others aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first_cell, *other_cells in rows:
        cells = [first_cell.ljust(widths[0]), *map(str.rjust, other_cells, widths[1:], strict=True)]
        lines.append("  ".join(cells))
    return lines


def escape_unprintable(text: str) -> str:
    """Return `text` with escape sequences for line breaks and terminal control codes, which file names can contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
