"""Rows of a CSV or Parquet file as JSON records, so that they take the same mapping and checks as any other."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from calmon.data.columns import whole
from calmon.errors import CalmonError
from calmon.monitor.classes import fold
from calmon.monitor.reading.mapping import SCORE_LISTS, FieldMap
from calmon.storage.session import Session, scratch_session

_WIDE = {"logits": "logits?", "probabilities": "probabilit(?:y|ies)|probas?|probs?"}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", fold(name))


class Layout:
    """Which column holds each field, whatever the header's letter case and spacing.

    Scores may also take one column per class: `logit_0` and so on in class order, or `logit_NAME`.
    """

    def __init__(self, header: Sequence[str], fields: FieldMap) -> None:
        self._header, self._fields = header, fields
        self.columns: dict[str, int] = {}
        self.wide: dict[str, dict[str, int]] = {}
        self.repeated: list[str] = []
        plain = [_plain(name) for name in header]
        for field, path in fields.paths.items():
            wanted = ".".join(path)
            found = [i for i, name in enumerate(header) if name.strip() == wanted]
            if found := found or [i for i, name in enumerate(plain) if name and name == _plain(wanted)]:
                self.columns[field] = found[0]
                self.repeated += [wanted] * (len(found) > 1)
            elif field in SCORE_LISTS:
                pattern = re.compile(
                    rf"(?:{_WIDE[field]}|{re.escape(wanted)})(?:[_.\[ ]|(?=\d))(.+?)\]?", re.IGNORECASE
                )
                matches = {match[1]: i for i, name in enumerate(header) if (match := pattern.fullmatch(name.strip()))}
                self.wide |= {field: matches} if matches else {}
        self._session: Session | None = None

    @property
    def missing(self) -> list[str]:
        """The required fields that have no column."""
        needed = {
            "inference": ("request_id", "timestamp"),
            "feedback": ("request_id", "resolved_intent"),
            "validation": ("label",),
        }
        absent = [
            field for field in needed[self._fields.kind] if field in self._fields.paths and field not in self.columns
        ]
        return [".".join(self._fields.paths[field]) for field in absent]

    def records(self, columns: Sequence[pa.Array]) -> pa.Array:
        """One JSON object per row. Columns that no field uses are kept, for a replay from the quarantine."""
        if self.repeated:
            raise CalmonError(f"the column {self.repeated[0]!r} appears more than once")
        tree: dict[str, Any] = {}
        placed = {field: columns[index] for field, index in self.columns.items()}
        for field, members in self.wide.items():
            if all(name.isdecimal() for name in members):
                placed[field] = {int(name): columns[members[name]] for name in sorted(members, key=int)}
            else:
                placed[field] = {name: columns[index] for name, index in members.items()}
        for field, column in placed.items():
            *parents, leaf = self._fields.paths[field]
            branch = tree
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[leaf] = column
        used = {*self.columns.values(), *(index for members in self.wide.values() for index in members.values())}
        for index, name in enumerate(self._header):
            if index not in used and name.strip() and name.strip().lower() not in map(str.lower, tree):
                tree[name.strip()] = columns[index]
        self._session = self._session or scratch_session()
        rows = pa.table({"cells": _nested(tree)})
        return whole(self._session.table("SELECT to_json(cells)::VARCHAR AS line FROM rows", rows=rows)["line"]).cast(
            pa.binary()
        )


def _nested(node: Any) -> pa.Array:
    if not isinstance(node, dict):
        return node
    parts = [_nested(part) for part in node.values()]
    if isinstance(next(iter(node)), str):
        return pa.StructArray.from_arrays(parts, list(node))
    cells = [pc.cast(part, pa.string()).fill_null("null") for part in parts]
    return pc.binary_join_element_wise("[", pc.binary_join_element_wise(*cells, ","), "]", "")
