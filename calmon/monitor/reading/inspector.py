"""Mistakes that leave every record valid: a misspelt version, ids that never meet, labels that are no class."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from calmon.calibration.sample import NO_VALUE
from calmon.calibration.scores import Array
from calmon.data.catalog import Catalog
from calmon.data.columns import categories, lengths_of, numbers, segment_columns, whole
from calmon.data.parsed import Parsed
from calmon.monitor.classes import class_indices
from calmon.schemas.config import Config
from calmon.schemas.records import STREAMS

_MOST_KEYS = 100_000


class LogInspector:
    def __init__(self) -> None:
        self.models: set[str] = set()
        self._segments: set[str] = set()
        self._labels: Counter[str] = Counter()
        self._keys: dict[str, Array] = dict.fromkeys(STREAMS, np.empty(0, np.uint64))
        self._below = 2**64 - 1
        self._like_probabilities: list[bool] = []

    def add(self, parsed: Parsed) -> None:
        rows = parsed.rows
        self._keep(parsed.kind, numbers(rows["key"]))
        if parsed.kind == "feedback":
            labels = categories(rows["label"])
            self._labels.update(dict(zip(labels.names, np.bincount(labels.codes).tolist(), strict=True)))
            return
        self.models.update(categories(rows["model"]).names)
        self._segments.update(name for name, column in segment_columns(rows).items() if {*column.names} - {NO_VALUE})
        if scored := np.count_nonzero(lengths_of(rows["logits"])):
            values = numbers(whole(rows["logits"]).flatten())
            self._like_probabilities.append(values.min() >= 0 and abs(values.sum() / scored - 1) < 0.02)

    def _keep(self, stream: str, keys: Array) -> None:
        """The lowest keys are a random part of the ids, and the same part of both streams."""
        self._keys[stream] = np.r_[self._keys[stream], keys[keys <= self._below]]
        if len(self._keys[stream]) > _MOST_KEYS:
            self._below //= 2
            self._keys = {name: kept[kept <= self._below] for name, kept in self._keys.items()}

    def remarks(self, catalog: Catalog, config: Config) -> Iterator[str]:
        if strangers := sorted(self.models - catalog.versions.keys()):
            known = f"; there is one for {', '.join(catalog.versions)}" if catalog.versions else ""
            yield f"No baseline for the model version {', '.join(strangers[:5])}{known}."
        if self._like_probabilities and all(self._like_probabilities):
            yield "The logits are positive and add up to 1. If they are probabilities, name the field `probabilities`."
        if self.models and (absent := [name for name in config.segments if name not in self._segments]):
            yield f"Traffic will not be sliced by {' or '.join(absent)}, which no record has; `segments` names yours."
        if self.models and len(self._keys["feedback"]):
            found = np.isin(self._keys["feedback"], self._keys["inference"]).mean()
            if found < 0.9:
                yield f"Only {found:.0%} of the labels match one of these requests."
        if catalog.versions:
            names = [name for name, _ in self._labels.most_common()]
            outside = np.all([class_indices(names, model.classes) < 0 for model in catalog.versions.values()], axis=0)
            if listed := [f"{names[i]} ({self._labels[names[i]]:,})" for i in np.flatnonzero(outside)[:5]]:
                yield f"Labels outside the class list, which count as wrong: {', '.join(listed)}."
