"""The labelled requests of a range, as Parquet for a retraining pipeline or the toolbox."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calmon.calibration.sample import Sample
from calmon.data.columns import SEGMENT, categories, matrix_column, names_column, numbers, segment_columns, whole
from calmon.errors import NotFoundError
from calmon.monitor.aggregate import cells_of
from calmon.monitor.classes import canonical
from calmon.monitor.derive import derived
from calmon.monitor.pipeline import Pipeline


def export_labelled(pipeline: Pipeline, name: str, start: int, end: int) -> bytes:
    """Its columns are those of a validation file. `sample_weight` takes the rows back to all traffic."""
    model, sink, writer = pipeline.catalog.versions.get(name), pa.BufferOutputStream(), None
    classes = model.classes if model else ()
    weights = pipeline.history.cube(name, [], [start, end]).overall[0].weights
    for day in range(start, end, 24):
        rows = pipeline.history.labelled(name, day, min(day + 24, end))
        rows = rows.filter(pipeline.settings.counted(categories(rows["source"])))
        for group in derived(rows, pipeline.catalog, pipeline.settings.policy) if len(rows) else ():
            columns = {
                "timestamp": group.rows["time"].cast(pa.timestamp("ms", "UTC")),
                "request_id": group.rows["request_id"],
                "label": names_column(canonical(categories(group.rows["label"]), classes)),
                "label_source": group.rows["source"],
                "top_intent": group.rows["top"],
                "calibrated_top_confidence": group.rows["confidence"],
                "calibrator_version": group.rows["calibrator"],
                "logits": group.rows["logits"],
                "sample_weight": np.maximum(weights[cells_of(group)], 1),
            }
            table = pa.table(
                {field: names_column(column) for field, column in segment_columns(group.rows).items()} | columns
            )
            writer = writer or pq.ParquetWriter(sink, table.schema.with_metadata({"classes": json.dumps(classes)}))
            writer.write_table(table)
    if writer is None:
        raise NotFoundError(f"{name} has no labelled request in that range")
    writer.close()
    return sink.getvalue().to_pybytes()


def pack_sample(sample: Sample, period: str) -> bytes:
    """For a command that works on a window of a running daemon."""
    columns = {"logits": matrix_column(sample.logits), "label": sample.labels, "weight": sample.weights}
    table = pa.table(columns | {SEGMENT + field: names_column(column) for field, column in sample.segments.items()})
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata({"sample": json.dumps([sample.classes, sample.rebuilt, period])}), sink
    )
    return sink.getvalue().to_pybytes()


def unpack_sample(packed: bytes) -> tuple[Sample, str]:
    table = pq.ParquetFile(pa.BufferReader(packed)).read()
    classes, rebuilt, period = json.loads(table.schema.metadata[b"sample"])
    logits = numbers(whole(table["logits"]).flatten()).reshape(-1, len(classes)).astype(float)
    return Sample(
        tuple(classes), logits, numbers(table["label"]), numbers(table["weight"]), segment_columns(table), rebuilt
    ), period
