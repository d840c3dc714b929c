"""The layout of parsed rows, and moving their columns between Arrow and numpy."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.sample import Categories
from calmon.calibration.scores import Array

NAME = pa.dictionary(pa.int32(), pa.string())
SEGMENT = "segment:"
"""A segment field's column is this prefix and the field's name."""
ABSENT = ""
"""How `categories` names a null."""

REQUESTS = pa.schema(
    {
        "key": pa.uint64(),
        "time": pa.int64(),
        "model": NAME,
        "calibrator": NAME,
        "top": NAME,
        "confidence": pa.float64(),
        "second": NAME,
        "second_confidence": pa.float64(),
        "margin": pa.float64(),
        "decision": pa.int8(),
        "threshold": pa.float64(),
        "logits": pa.list_(pa.float64()),
        "names": pa.list_(pa.string()),  # of the logits, when they are not yet in class order
    }
)
LABELS = pa.schema(
    {"key": pa.uint64(), "label_time": pa.int64(), "request_id": pa.string(), "label": NAME, "source": NAME}
)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def numbers(column: pa.Array | pa.ChunkedArray) -> Array:
    """A null becomes NaN."""
    return whole(column).to_numpy(zero_copy_only=False)


def present(column: pa.Array | pa.ChunkedArray) -> Array:
    return numbers(pc.is_valid(column))


def flags(column: pa.Array | pa.ChunkedArray) -> Array:
    return numbers(column.fill_null(False))


def nullable(values: Array) -> pa.Array:
    return pa.array(values, mask=np.isnan(values))


def categories(column: pa.Array | pa.ChunkedArray) -> Categories:
    """Only names that occur are listed."""
    encoded = whole(column).dictionary_encode()
    names = [*encoded.dictionary.to_pylist(), ABSENT]
    codes = numbers(encoded.indices.fill_null(len(names) - 1)).astype(np.intp)
    used = np.bincount(codes, minlength=len(names)) > 0
    if not used[: used.sum()].all():
        codes = (used.cumsum() - 1)[codes]
    return Categories(codes, [name for name, keep in zip(names, used.tolist(), strict=True) if keep])


def names_column(column: Categories) -> pa.DictionaryArray:
    absent = np.array([name == ABSENT for name in column.names], bool)
    indices = pa.array(column.codes.astype(np.int32), mask=absent[column.codes] if absent.any() else None)
    return pa.DictionaryArray.from_arrays(indices, pa.array(column.names, pa.string()), safe=False)


def lists(values: Array | pa.Array, lengths: Array, valid: Array | None = None) -> pa.ListArray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(offsets, values, mask=None if valid is None or valid.all() else pa.array(~valid))


def matrix_column(matrix: Array, valid: Array | None = None) -> pa.ListArray:
    """`matrix` has one row for each true entry of `valid`."""
    lengths = np.full(len(matrix), matrix.shape[1]) if valid is None else valid * matrix.shape[1]
    return lists(matrix.ravel(), lengths, valid)


def lengths_of(column: pa.Array | pa.ChunkedArray) -> Array:
    return numbers(pc.list_value_length(column).fill_null(0))


def replaced(table: pa.Table, **columns: pa.Array) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, in which a segment column that only some have is null for the others."""
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")


def segment_columns(rows: pa.Table) -> dict[str, Categories]:
    return {
        name.removeprefix(SEGMENT): categories(rows[name]) for name in rows.column_names if name.startswith(SEGMENT)
    }


def factorize(keys: Array) -> tuple[Array, Array]:
    """The distinct integers, and each row's index among them."""
    encoded = pa.array(keys).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.intp)
