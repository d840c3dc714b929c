"""Reading `logits`, `probabilities` and `score`, in any of their shapes, as logits."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calmon.calibration.scores import LOGIT_LIMIT, Array, binary_logits, logits_of
from calmon.data.columns import flags, lengths_of, lists, matrix_column, numbers, present, whole
from calmon.monitor.classes import REST
from calmon.monitor.reading.mapping import SCORE_LISTS, FieldMap
from calmon.monitor.reading.verdicts import Verdicts
from calmon.schemas import limits
from calmon.schemas.config import Input
from calmon.storage.session import Session, literal

SUM_TOLERANCE = 0.1
_NAMES = pa.list_(pa.string())


def mention_sql(fields: FieldMap, expressions: dict[str, str]) -> dict[str, str]:
    """For each score field, whether the record may hold it in some shape other than a plain list."""
    columns, earlier = {}, []
    for field in SCORE_LISTS:
        earlier.append(f"{expressions[field]} IS NULL")
        keys = [key for key in fields.paths.get(field, ()) if not key.isdigit()]
        needle = literal(keys[-1] + '"' if keys and keys[-1].isascii() and keys[-1].isidentifier() else "")
        columns[f"mentions_{field}"] = f"CASE WHEN {' AND '.join(earlier)} THEN contains(line, {needle}) END"
    return columns


class ScoreReader:
    def __init__(self, session: Session, fields: FieldMap, settings: Input) -> None:
        self._session, self._fields, self._settings = session, fields, settings

    def read(self, table: pa.Table, text: pa.Array, verdicts: Verdicts) -> tuple[pa.Array, pa.Array]:
        """Each record's logits, and their names if it gave any. Logits outrank probabilities, and those a score."""
        logits, names = self._lists("logits", table, text, verdicts, verdicts.good)
        if logits.null_count < len(table):
            logits = self._from_logits(logits, names, verdicts)
        if logits.null_count:
            more, more_names = self._lists("probabilities", table, text, verdicts, ~present(logits) & verdicts.good)
            if more.null_count < len(table):
                more, more_names = self._from_probabilities(more, more_names, verdicts, ~present(logits))
                logits, names = pc.coalesce(logits, more), pc.if_else(pc.is_valid(logits), names, more_names)
        if logits.null_count and table["score"].null_count < len(table):
            logits = _or_score(logits, numbers(table["score"]).clip(0, 1))
        verdicts.reject(lengths_of(logits) > limits.CLASSES + 1, f"there are more than {limits.CLASSES:,} classes")
        return _only(logits, verdicts.good), _only(names, verdicts.good)

    def _lists(
        self, field: str, table: pa.Table, text: pa.Array, verdicts: Verdicts, wanted: Array
    ) -> tuple[pa.Array, pa.Array]:
        values, names = whole(table[field]).cast(pa.list_(pa.float64())), pa.nulls(len(table), _NAMES)
        flat = numbers(values.flatten())
        # The typed parse gives null for a pair, and 1 or 0 for true or false, so those rows are read again as text.
        suspects = np.flatnonzero(_any(values, (flat == 0) | (flat == 1)))
        odd = flags(table[f"mentions_{field}"]) | _any(values, np.isnan(flat))
        odd[suspects] |= flags(pc.match_substring_regex(text.take(suspects), r"[\[,]\s*(true|false)"))
        odd &= wanted
        if odd.any() and field in self._fields.paths:
            again = self._session.table(self._any_shape_sql(field), lines=pa.table({"line": text.filter(odd)}))
            place = np.where(odd, len(table) + odd.cumsum() - 1, np.arange(len(table)))
            values = pa.concat_arrays([values, whole(again["scores"]).cast(values.type)]).take(place)
            names = pa.concat_arrays([names, whole(again["names"]).cast(_NAMES)]).take(place)
            unpaired = (lengths_of(names) != lengths_of(values)) | _any(names, ~present(names.flatten()))
            pair = (
                f"`{self._settings.pair_label}` and `{self._settings.pair_score}` (input.pair_label, input.pair_score)"
            )
            verdicts.reject(present(names) & unpaired, f"each entry of {self._fields.shown(field)} needs {pair}")
        keep = (lengths_of(values) > 0) & verdicts.good
        return _only(values, keep), _only(names, keep)

    def _any_shape_sql(self, field: str) -> str:
        label, score = (
            literal(f"$[*].{json.dumps(key)}") for key in (self._settings.pair_label, self._settings.pair_score)
        )
        return f"""
            WITH found AS (SELECT json_extract(line, {self._fields.pointer(field)}) AS x FROM lines),
            unwrapped AS (
                SELECT CASE
                    WHEN x = '""' OR x = 'NaN' THEN NULL
                    WHEN prefix(x, '"') AND json_valid(x ->> '$') THEN json(x ->> '$')
                    WHEN prefix(x, '[[') AND json_array_length(x) = 1 THEN x -> 0
                    ELSE x
                END AS x FROM found
            )
            SELECT
                CASE
                    WHEN prefix(x, '{{') THEN json_keys(x)
                    WHEN prefix(x, '[{{') THEN json_extract_string(x, {label})
                END AS names,
                try_cast(CASE
                    WHEN prefix(x, '{{') THEN json_extract_string(x, '$.*')
                    WHEN prefix(x, '[{{') THEN
                        list_resize(json_extract_string(x, {score}), json_array_length(x)::BIGINT)
                    WHEN prefix(x, '[') THEN json_extract_string(x, '$[*]')
                    WHEN x <> 'null' THEN [x::VARCHAR]
                END AS DOUBLE[]) AS scores
            FROM unwrapped"""

    def _from_logits(self, values: pa.Array, names: pa.Array, verdicts: Verdicts) -> pa.Array:
        flat, lengths, name = numbers(values.flatten()), lengths_of(values), self._fields.shown("logits")
        if not (flat.max() <= LOGIT_LIMIT and flat.min() >= -LOGIT_LIMIT):
            verdicts.reject(
                _any(values, ~(flat <= LOGIT_LIMIT)), f"{name} must be finite numbers of at most {LOGIT_LIMIT:,.0f}"
            )
            verdicts.reject(present(values) & ~_any(values, flat > -LOGIT_LIMIT), f"{name} are all masked")
            values = lists(np.nan_to_num(flat).clip(-LOGIT_LIMIT, LOGIT_LIMIT), lengths, present(values))
        if (single := lengths == 1).any():
            verdicts.reject(single & present(names), f"{name} name only one class")
            padded = np.insert(numbers(values.flatten()), (lengths.cumsum() - 1)[single], 0)
            values = lists(padded, lengths + single, present(values))
        return values

    def _from_probabilities(
        self, values: pa.Array, names: pa.Array, verdicts: Verdicts, used: Array
    ) -> tuple[pa.Array, pa.Array]:
        flat, lengths, name = numbers(values.flatten()), lengths_of(values), self._fields.shown("probabilities")
        verdicts.reject(used & _any(values, ~((flat >= 0) & (flat <= 1 + 1e-6))), f"{name} must be numbers from 0 to 1")
        flat, named = np.nan_to_num(flat).clip(0, 1), present(names)
        total = np.bincount(np.arange(len(values)).repeat(lengths), flat, len(values))
        single = (lengths == 1) & ~named
        short = (total < 1 - SUM_TOLERANCE) & ~named & ~single
        verdicts.reject(
            used & present(values) & (short | (total > 1 + SUM_TOLERANCE) | ((total == 0) & named)),
            f"{name} do not add up to 1",
        )
        # A ranking gains an entry for what it leaves out, and a lone probability gains the negative class before it.
        ends, grown = lengths.cumsum(), named | single
        flat = np.insert(flat, (ends - single)[grown], (1 - total[grown]).round(12).clip(0))
        if named.any():
            sizes = lengths_of(names)
            place = np.insert(np.arange(sizes.sum()), sizes.cumsum()[named], sizes.sum())
            names = lists(pa.concat_arrays([names.flatten(), pa.array([REST])]).take(place), sizes + named, named)
        return lists(logits_of(flat), lengths + grown, present(values)), names


def _only(values: pa.Array, keep: Array) -> pa.Array:
    """Null for the other rows."""
    return values.take(pa.array(np.arange(len(values)), mask=~keep)) if (present(values) & ~keep).any() else values


def _or_score(logits: pa.Array, score: Array) -> pa.Array:
    given = ~np.isnan(score)
    return pc.coalesce(logits, matrix_column(binary_logits(score[given]), given))


def _any(values: pa.Array, marked: Array) -> Array:
    """Which lists hold a marked element."""
    rows = np.zeros(len(values), bool)
    if marked.any():
        rows[np.searchsorted(lengths_of(values).cumsum(), np.flatnonzero(marked), "right")] = True
    return rows
