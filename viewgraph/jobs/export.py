"""The `export` command: write one table of a model as CSV."""

from typing import TextIO

from viewgraph.core.errors import UserError
from viewgraph.storage.csv_writing import write_csv
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.tables import TABLE_SORT_COLUMNS

BATCH_ROW_COUNT = 10_000


def export(model: Model | str | StoragePath, table: str, stream: TextIO) -> None:
    """Write `table` (`images`, `nodes`, `edges` or `paths`) of `model` to `stream` as CSV, one batch at a time."""
    if table not in TABLE_SORT_COLUMNS:
        raise UserError(f"There is no table {table!r}. The tables are {', '.join(TABLE_SORT_COLUMNS)}.")
    dataset = to_model(model).open_dataset(table)
    batches = dataset.to_batches(batch_size=BATCH_ROW_COUNT)
    rows = (row for batch in batches for row in zip(*batch.to_pydict().values(), strict=True))
    write_csv(dataset.schema.names, rows, stream)
