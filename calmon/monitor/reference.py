"""What a sample looks like to the rules when a given calibrator serves it."""

import numpy as np
import pyarrow as pa

from calmon.calibration.cells import MEASURES
from calmon.calibration.sample import Categories, Sample, effective_size
from calmon.data.catalog import Activation, Catalog, ModelVersion, Reference, VersionState
from calmon.data.columns import REQUESTS, SEGMENT, matrix_column, names_column
from calmon.monitor.aggregate import Aggregator
from calmon.schemas.artifact import Artifact
from calmon.schemas.config import AggregateSettings


def rows_of(sample: Sample, model_version: str) -> pa.Table:
    """The sample as labelled requests that log only their logits."""
    size, zeros = len(sample), np.zeros(len(sample), np.intp)
    return pa.table(
        {column.name: pa.nulls(size, column.type) for column in REQUESTS}
        | {SEGMENT + field: names_column(column) for field, column in sample.segments.items()}
        | {
            "time": zeros,
            "model_version": names_column(Categories(zeros, [model_version])),
            "logits": matrix_column(sample.logits.astype(float)),
            "label": names_column(Categories(sample.labels + 1, ["(outside)", *sample.classes])),
            "source": pa.nulls(size, pa.string()),
        }
    )


def reference_of(sample: Sample, artifact: Artifact, settings: AggregateSettings) -> Reference:
    """The sample goes through the same sums as live traffic, so that the two compare like with like."""
    version, rows = artifact.calibrator_version, rows_of(sample, artifact.model_version)
    model = ModelVersion(VersionState(version, (Activation(version, 0, "baseline"),)), {version: artifact}, {})
    aggregator = Aggregator(Catalog({artifact.model_version: model}), settings)
    sums = pa.concat_tables(
        [aggregator.requests(rows, sample.weights / sample.weights.mean()), aggregator.labels(rows)]
    )
    sums = sums.group_by(["field", "value", "cell"], use_threads=False).aggregate([(name, "sum") for name in MEASURES])
    packed = [
        (row["field"], row["value"], row["cell"], [row[f"{name}_sum"] for name in MEASURES]) for row in sums.to_pylist()
    ]
    return Reference(packed, effective_size(sample.weights))
