"""Give the input's passthrough columns names and types that Spark can read and that viewgraph does not reserve."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from viewgraph.images.notes import InputNotes
from viewgraph.storage.tables import IMAGE_COLUMNS

RESERVED_NAMES = {*IMAGE_COLUMNS, "id", "file", "column", "row", "unpadded", "_stamp", "_fitted", "_metadata"}
SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
SPARK_TYPE_KEY = b"spark_type"  # in a field's metadata: its type as Spark's JSON, which Parquet alone may not express
MAX_DECIMAL_PRECISION = 38  # Spark's limit
WIDER_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.null(): pa.string(),
}


@dataclass(frozen=True)
class PassthroughColumns:
    """The columns that a job copies from all of its input tables to the table `images`."""

    fields: list[pa.Field]  # with their output names and types
    output_names: dict[str, str]  # by the input column's name in lower case, since Spark ignores case

    def select_columns(self, columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """Return one file's `columns` under their output names."""
        return {
            self.output_names[distinct_name.lower()]: columns[input_name]
            for input_name, distinct_name in _make_names_distinct(columns).items()
            if distinct_name.lower() in self.output_names
        }


def _make_names_distinct(input_names: Iterable[str]) -> dict[str, str]:
    """Map each of one file's column names to itself, with underscores appended where two differ only in case."""
    distinct_names: dict[str, str] = {}
    used_names: set[str] = set()
    for input_name in input_names:
        name = input_name
        while name.lower() in used_names:
            name += "_"
        used_names.add(name.lower())
        distinct_names[input_name] = name
    return distinct_names


def merge_columns(schemas: Iterable[Mapping[str, pa.Field]], notes: InputNotes) -> PassthroughColumns:
    """Merge `schemas`, each file's passthrough fields by name. A dropped or converted column is reported in `notes`."""
    variants_by_name = _group_fields_by_name(schemas, notes)
    fields = []
    output_names = {}
    for lowercase_name, variants in variants_by_name.items():
        name = variants[0].name
        input_types = list(dict.fromkeys(field.type for field in variants))
        type_names = " and ".join(map(str, input_types))
        output_type = _merge_types(input_types)
        if output_type is None:
            notes.add_warning(f"Column {name!r} is dropped, since Spark cannot hold {type_names} in one column.")
            continue
        if set(input_types) not in ({output_type}, {output_type, pa.null()}):
            notes.add_warning(f"Column {name!r} is converted from {type_names} to {output_type}.")
        if lowercase_name in RESERVED_NAMES:
            while name.lower() in RESERVED_NAMES or name.lower() in variants_by_name:
                name = f"input_{name}"
        metadata = variants[0].metadata if input_types == [output_type] else None
        fields.append(pa.field(name, output_type, metadata=metadata))
        output_names[lowercase_name] = name
    return PassthroughColumns(fields, output_names)


def _group_fields_by_name(schemas: Iterable[Mapping[str, pa.Field]], notes: InputNotes) -> dict[str, list[pa.Field]]:
    """Return the distinct fields that `schemas` have for each column, by its name in lower case."""
    variants_by_name: dict[str, list[pa.Field]] = {}
    for fields in schemas:
        for input_name, name in _make_names_distinct(fields).items():
            input_field = fields[input_name]
            field = input_field.with_name(name).with_type(get_logical_type(input_field.type))
            variants = variants_by_name.setdefault(name.lower(), [])
            if field not in variants:
                variants.append(field)
            if name != input_name:
                notes.add_warning(
                    f"Column {input_name!r} is named {name!r}, since another differs from it only in case."
                )
    return variants_by_name


def _merge_types(data_types: list[pa.DataType]) -> pa.DataType | None:
    """Return a type that Spark can read and that holds all `data_types`, or None if there is none."""
    try:
        schemas = [pa.schema({"column": data_type}) for data_type in data_types]
        return _get_spark_compatible_type(pa.unify_schemas(schemas, promote_options="permissive").types[0])
    except pa.ArrowException:
        if any(pa.types.is_nested(data_type) or data_type == pa.binary() for data_type in data_types):
            return None
        return pa.string()


def _map_nested_types(data_type: pa.DataType, convert_type: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `convert_type` to the children of a struct, map or list type. Other types are returned unchanged."""
    if pa.types.is_struct(data_type):
        return pa.struct([pa.field(child.name, convert_type(child.type)) for child in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(convert_type(data_type.key_type), convert_type(data_type.item_type))
    return pa.list_(convert_type(data_type.value_type)) if is_list_type(data_type) else data_type


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is any of Arrow's list types: variable, large, fixed-size or view."""
    return pa.types.is_nested(data_type) and hasattr(data_type, "value_type") and not pa.types.is_map(data_type)


def get_logical_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` without the details of Arrow's memory layout, such as dictionaries and offset widths."""
    if pa.types.is_dictionary(data_type):
        return get_logical_type(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return get_logical_type(data_type.storage_type)
    if data_type in (pa.large_string(), pa.string_view()):
        return pa.string()
    if data_type in (pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type):
        return pa.binary()
    return _map_nested_types(data_type, get_logical_type)


def _get_spark_compatible_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if pa.types.is_decimal(data_type):
        if data_type.precision > MAX_DECIMAL_PRECISION:
            return pa.string()
        return pa.decimal128(data_type.precision, data_type.scale)
    if pa.types.is_duration(data_type):
        return pa.int64()
    if pa.types.is_time(data_type):
        return pa.string()
    return WIDER_TYPES.get(data_type) or _map_nested_types(data_type, _get_spark_compatible_type)


def add_spark_types(schema: pa.Schema) -> pa.Schema:
    """Return a Parquet file's `schema` with each field's Spark type in its metadata, if Spark wrote the file."""
    spark_schema = json.loads((schema.metadata or {}).get(SPARK_SCHEMA_KEY, "{}"))
    metadata_by_name = {
        field["name"]: {SPARK_TYPE_KEY: json.dumps(field["type"])} for field in spark_schema.get("fields", [])
    }
    return pa.schema(pa.field(field.name, field.type, metadata=metadata_by_name.get(field.name)) for field in schema)


def describe_fields(fields: dict[str, pa.Field]) -> dict[str, tuple[str, str]]:
    """Return the name and Arrow type of each of `fields`, for a cache key."""
    return {name: (field.name, str(field.type)) for name, field in fields.items()}
