"""Read rows from Parquet, and from the tables of pandas, `datasets` and Ray."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from kithara_lite.data.readers.files import open_bytes
from kithara_lite.data.readers.json_reader import parse_json
from kithara_lite.data.records import BrokenRecord, Record
from kithara_lite.errors import UserError


def read_parquet(path: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            places = _json_places(pyarrow.struct(table.schema_arrow))
            rows = (row for batch in table.iter_batches(batch_size=1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                try:
                    row = _from_arrow(row, places, parse_json)
                except BrokenRecord as error:
                    row = error
                yield Record(f"{path}, row", number, row)
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} isn't a whole Parquet file ({error}). Copy it again.") from error


def iterate_rows(source: Any) -> Iterable[Any]:
    if hasattr(source, "iter_rows") and hasattr(source, "context"):  # Ray
        source.context.execution_options.preserve_order = True  # every host must see the same order
        return map(_from_arrow, source.iter_rows())
    if hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas
        return source.astype(object).where(source.notna(), None).to_dict("records")
    if hasattr(source, "features") and hasattr(source, "column_names"):  # `datasets`
        places = _json_places(source.features.type) if source.features else None
        return (_from_arrow(row, places) for row in source)  # it parses JSON cells itself
    if isinstance(source, Mapping):
        raise UserError(
            f"The data is a mapping with the keys {', '.join(map(str, source))}. Pass a list of rows, or "
            'one split of a data set, such as data["train"].'
        )
    if not isinstance(source, Iterable):
        raise UserError(f"Can't read rows from a {type(source).__name__}. Pass a file or a list of dicts.")
    return source


def _json_places(kind: Any) -> Any:
    """Where an Arrow type holds JSON: True for here, or the places under each key. Lists are seen through."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return True
    if pyarrow.types.is_struct(kind):
        return {field.name: _json_places(field.type) for field in kind}
    return _json_places(kind.value_type) if hasattr(kind, "value_type") else None


def _from_arrow(value: Any, places: Any = None, parse: Callable[[str], Any] = str) -> Any:
    """Arrow gives each object the keys of all the others as nulls, which a tool call would be trained on.

    Inside a JSON cell, a null is the user's own.
    """
    if isinstance(value, list):
        return [_from_arrow(item, places, parse) for item in value]
    if places is True:
        return parse(value) if isinstance(value, str) else value
    if isinstance(value, Mapping):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: _from_arrow(item, places and places.get(key), parse) for key, item in present}
    return value
