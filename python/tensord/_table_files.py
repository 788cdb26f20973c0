"""Arrow and Parquet files, through pyarrow."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tensord import _arrow, _native
from tensord._columns import Field
from tensord._dtypes import OPAQUE, Kind, kind_of
from tensord._errors import Error, InvalidArgument, OutOfMemory, Unsupported, from_os
from tensord._notes import is_skipped

# A file is read about this much at a time, so that it is never in memory twice.
_BATCH_BYTES = 16 << 20


def read(
    connection: _native.Connection, path: bytes, floats: str | None, skip: Collection[str]
) -> _native.TableHandle:
    """An unnamed table."""
    if floats is not None and kind_of(floats) != Kind.REAL:
        raise InvalidArgument(f"dtype converts a table's floats, so it cannot be {floats}")
    try:
        with open(path, "rb") as file, _arrow.translated_errors():
            schema, batches = _open(file, skip)
            columns = _arrow.flattened(schema.empty_table()).schema
            fields = _fields_for([c for c in columns if not is_skipped(c.name, skip)], floats)
            table = connection.create_table(None, fields, _capacity_in(schema))
            for batch in batches:
                batch.validate(full=True)
                rows = _arrow.flattened(pa.table(batch)).select([field.key for field in fields])
                rows = rows.replace_schema_metadata(schema.metadata)
                table.append(_arrow.columns_of(rows, fields), None)
    except Error:
        raise
    except (OSError, ValueError) as error:  # Those are what pyarrow raises for other damage.
        raise InvalidArgument(str(error)) from None
    except MemoryError:
        raise OutOfMemory("it is damaged, or one of its batches is too large to read") from None
    return table


def _open(file: IO[bytes], skip: Collection[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, page_checksum_verification=True)
        metadata, schema = parquet.metadata, parquet.schema_arrow
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        rows = min(_BATCH_BYTES * metadata.num_rows // max(size, 1) + 1, 65536)
        wanted = [key for key in schema.names if not is_skipped(key, skip)]
        return schema, parquet.iter_batches(rows, columns=wanted)
    if start == b"ARROW1":
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def _fields_for(columns: list[pa.Field], floats: str | None) -> list[Field]:
    fields, refused = [], {}
    for column in columns:
        try:
            field = _arrow.field_for(column)
        except Unsupported as error:
            refused[column.name] = error
            continue
        is_float = isinstance(field.dtype, str) and kind_of(field.dtype) == Kind.REAL
        converts = floats is not None and is_float and field.dtype not in OPAQUE
        fields.append(field._replace(dtype=floats or "") if converts else field)
    if refused:
        causes = "".join(f"cannot keep {key!r}: {why}; " for key, why in [*refused.items()][:8])
        raise Unsupported(f"{causes}load the rest with skip={[*refused]}")
    return fields


def _capacity_in(schema: pa.Schema) -> int | None:
    note = (schema.metadata or {}).get(_arrow.CAPACITY_KEY)
    if note is not None and not note.isdigit():
        raise InvalidArgument(f"its capacity is {note!r}, which is no number")
    return None if note is None else int(note)


def write(table: _native.TableHandle, path: bytes, format: str) -> None:
    rows = _arrow.table_of(table)

    def fill(descriptor: int) -> None:
        try:
            with open(descriptor, "wb", closefd=False) as file, _arrow.translated_errors():
                if format == "parquet":
                    pq.write_table(rows, file, write_page_checksum=True)
                else:
                    with pa.ipc.new_file(file, rows.schema) as writer:
                        writer.write_table(rows, _BATCH_BYTES * len(rows) // (rows.nbytes + 1) + 1)
        except Error:
            raise
        except OSError as error:
            raise from_os(error) from None

    _native.replace_file(path, fill)
