"""A stored window's sample as bytes, which carry it from the daemon to a toolbox command."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from calmon.calibration.sample import Sample
from calmon.data.columns import SEGMENT, matrix_column, names_column, numbers, segment_columns, whole


def pack_sample(sample: Sample, period: str) -> bytes:
    """Write a sample as Parquet. `period` says in words where it is from."""
    columns = {"logits": matrix_column(sample.logits), "label": sample.labels, "weight": sample.weights}
    segments = {SEGMENT + field: names_column(column) for field, column in sample.segments.items()}
    metadata = {"sample": json.dumps([sample.classes, sample.rebuilt, period])}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns | segments).replace_schema_metadata(metadata), sink)
    return sink.getvalue().to_pybytes()


def unpack_sample(packed: bytes) -> tuple[Sample, str]:
    """Read back the sample and the period that `pack_sample` wrote."""
    table = pq.ParquetFile(pa.BufferReader(packed)).read()
    classes, rebuilt, period = json.loads(table.schema.metadata[b"sample"])
    logits = numbers(whole(table["logits"]).flatten()).reshape(-1, len(classes)).astype(float)
    labels = numbers(table["label"])
    weights = numbers(table["weight"])
    return Sample(tuple(classes), logits, labels, weights, segment_columns(table), rebuilt), period
