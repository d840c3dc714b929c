"""Checks on the scalar fields of records: ids, names and numbers."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.sample import Categories
from calmon.calibration.scores import Array
from calmon.data.catalog import Catalog
from calmon.data.columns import (
    ABSENT,
    categories,
    flags,
    names_column,
    nullable,
    numbers,
    whole,
)
from calmon.monitor.classes import class_indices, fold
from calmon.monitor.reading.mapping import FieldMap
from calmon.monitor.reading.verdicts import Verdicts
from calmon.schemas import limits
from calmon.schemas.artifact import NEVER

_NO_LABEL = {"nan", "null", "none", "n/a", "#n/a", "na", "<na>", "\\n", "_", "-"}
_CONTAINER = r'^(\{\s*["}]|\[\s*([\]\["{\d-]|true|false|null))'


class Extracted:
    """A chunk's extracted fields, each checked as it is taken."""

    def __init__(self, table: pa.Table, text: pa.Array, fields: FieldMap, verdicts: Verdicts) -> None:
        self.table, self.text, self.fields, self.verdicts = table, text, fields, verdicts

    def require(self, field: str, given: Array) -> None:
        self.verdicts.reject(
            ~given,
            f"{self.fields.shown(field)} is missing; if it has another name, "
            f"map it in [input.{self.fields.kind}] of the config that `calmon init` writes",
        )

    def check_number(self, field: str) -> None:
        if self.table[field].null_count < len(self.table):
            values = numbers(self.table[field])
            if field == "sample_weight":
                self.verdicts.reject(
                    (values <= 0) | np.isinf(values), f"{self.fields.shown(field)} must be a positive number"
                )
            else:
                bad = (values < -1e-6) | (values > (NEVER if field == "threshold_used" else 1) + 1e-6)
                self.verdicts.reject(bad, f"{self.fields.shown(field)} must be a number from 0 to 1")

    def number(self, field: str) -> pa.Array:
        return nullable(numbers(self.table[field]).clip(0, NEVER if field == "threshold_used" else 1))

    def ids(self) -> pa.Array:
        ids, name = pc.utf8_trim_whitespace(whole(self.table["request_id"])), self.fields.shown("request_id")
        sizes = numbers(pc.binary_length(ids).fill_null(0))
        self.require("request_id", sizes > 0)
        if sizes.max(initial=0) > limits.NAME_CHARACTERS:
            self.verdicts.reject(flags(pc.greater(pc.utf8_length(ids), limits.NAME_CHARACTERS)), _too_long(name))
        # Ordinary ids hold none of these bytes, so most chunks skip the regular expressions.
        data = ids.buffers()[2].to_pybytes() if sizes.any() else b""
        if any(mark in data for mark in (b".", b"{", b"[", b"+")) or (sizes <= 5).any():
            odd = flags(pc.match_substring_regex(ids, f"{_CONTAINER}|^(true|false|NaN)$"))
            self.verdicts.reject(odd, f"{name} must be text or a number")
            rounded = flags(pc.match_substring_regex(ids, r"^\d([.,]\d+)?[eE]\+\d+$|^\d\.\d+e\d\d$"))
            self.verdicts.reject(rounded, f"{name} was rounded to scientific notation; save that column as text")
            ids = pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")
        return ids

    def names(self, field: str, clean: Callable[[str], str] = str, free_text: bool = False) -> Categories:
        """A column of names without stray spaces. The work is per distinct name, not per row."""
        column, shown = categories(self.table[field]), self.fields.shown(field)
        stripped = [unicodedata.normalize("NFC", name.strip()) for name in column.names]

        def reject(faulty: Callable[[str], object], reason: str) -> None:
            if any(marks := [bool(faulty(name)) for name in stripped]):
                self.verdicts.reject(np.array(marks)[column.codes], reason)

        reject(lambda name: len(name) > limits.NAME_CHARACTERS, _too_long(shown))
        if not free_text:
            reject(re.compile(_CONTAINER).match, f"{shown} must be text or a number")
            reject(re.compile(r"[\x00-\x1f]").search, f"{shown} holds a line break or another control character")
        return column.renamed(clean(name[: limits.NAME_CHARACTERS]) for name in stripped)

    def label(self, field: str, catalog: Catalog) -> pa.Array:
        """Words for "nothing" are no label, unless a model has a class of that name."""

        def clean(name: str) -> str:
            if not is_placeholder(name) or (fold(name) == "none" and not catalog.versions):
                return name
            return name if any(class_indices([name], m.classes)[0] >= 0 for m in catalog.versions.values()) else ABSENT

        return names_column(self.names(field, clean))


def is_placeholder(label: str) -> bool:
    return not label or fold(label) in _NO_LABEL


def _too_long(name: str) -> str:
    return f"{name} is over the limit of {limits.NAME_CHARACTERS} characters"
