"""pandas to load and join, then one Evidently report an hour: drift of three columns, and accuracy."""

import sys
import warnings

import pandas as pd
from evidently import DataDefinition, Dataset, MulticlassClassification, Report
from evidently.metrics import Accuracy, MeanValue, ValueDrift

warnings.simplefilter("ignore")
NUMBERS, CLASS = ["calibrated_top_confidence", "margin"], "top_intent"
parts = pd.read_json(f"{sys.argv[1]}/inference.jsonl", lines=True, chunksize=100_000)
requests = pd.concat(part[["timestamp", "request_id", CLASS, *NUMBERS]] for part in parts).drop_duplicates("request_id")
labels = pd.read_json(f"{sys.argv[1]}/feedback.jsonl", lines=True)[["request_id", "resolved_intent"]]
joined = requests.merge(labels, how="left")
plain = DataDefinition(numerical_columns=NUMBERS, categorical_columns=[CLASS])
labelled = DataDefinition(classification=[MulticlassClassification(target="resolved_intent", prediction_labels=CLASS)])
reference = Dataset.from_pandas(joined[:3000][[CLASS, *NUMBERS]], plain)
for _, hour in joined.groupby(joined.timestamp.dt.floor("h")):
    drift = Report([MeanValue(column=NUMBERS[0]), *(ValueDrift(column=name) for name in (CLASS, *NUMBERS))])
    drift.run(Dataset.from_pandas(hour[[CLASS, *NUMBERS]], plain), reference)
    Report([Accuracy()]).run(Dataset.from_pandas(hour[[CLASS, "resolved_intent"]].dropna(), labelled))
print(len(joined))
