"""The stored output of a stage."""

from dataclasses import dataclass
from typing import Any

from viewgraph.core.stored_names import KeyLiteral
from viewgraph.storage.paths import StoragePath

TABLE_DIRECTORY_NAME = "table"


@dataclass(frozen=True)
class StageOutput:
    key: str  # identifies the content
    directory: StoragePath  # holds the table and any fitted arrays
    metadata: dict[str, Any]  # JSON values, such as counts

    @property
    def table_directory(self) -> StoragePath:
        return self.directory / TABLE_DIRECTORY_NAME

    def get_key_parts(self) -> KeyLiteral:
        return KeyLiteral(f"Stage(key='{self.key}')")  # the text by which stored format 1 keys its features
