"""The names and columns of the published tables. docs/tables.md documents them."""

IMAGE_COLUMNS = [
    "source",
    "status",
    "reason",
    "node",
    "azimuth",
    "confidence",
    "duplicate_of",
    "box_left",
    "box_top",
    "box_right",
    "box_bottom",
    "photo",
]
# The name of each table, and the columns by which its rows are sorted.
TABLE_SORT_COLUMNS = {
    "images": ["source", "photo"],
    "nodes": ["node"],
    "edges": ["src", "dst"],
    "paths": ["method", "path", "position"],
}
