"""Where each field is found in a record, and the SQL that takes it out."""

import json
from typing import Any

from calmon.data.columns import SEGMENT
from calmon.schemas.config import Config, Constant
from calmon.schemas.records import RECORDS
from calmon.storage.session import literal

Path = tuple[str, ...]

SCORE_LISTS = ("logits", "probabilities")
NUMBERS = ("calibrated_top_confidence", "second_confidence", "margin", "threshold_used", "score", "sample_weight")


class FieldMap:
    """The fields of one kind of record. Segment fields carry the `SEGMENT` prefix."""

    def __init__(self, kind: str, config: Config) -> None:
        self.kind = kind
        mapped = getattr(config.input, kind)
        fields = {name: name for name in RECORDS[kind].__struct_fields__}
        fields |= {SEGMENT + name: name for name in config.segments if kind != "feedback"}
        self.paths: dict[str, Path] = {}
        self.constants: dict[str, str] = {}
        self.enveloped: dict[str, str] = {}
        for field, name in fields.items():
            source = mapped.get(name, name)
            if isinstance(source, Constant):
                self.constants[field] = source.value
            elif isinstance(source, str) and (source == "@key" or source.startswith("@header.")):
                # A file has no keys or headers, so there the field is looked for under its own name.
                self.enveloped[field], self.paths[field] = source, (name,)
            else:
                self.paths[field] = tuple(source.split(".") if isinstance(source, str) else source)

    def shown(self, field: str) -> str:
        """The field as a message should name it."""
        name = field.removeprefix(SEGMENT)
        source = self.enveloped.get(field) or ".".join(self.paths.get(field, (name,)))
        return name if source == name else f"{name} (read from {source})"

    def pointer(self, field: str) -> str:
        return literal("".join("/" + key.replace("~", "~0").replace("/", "~1") for key in self.paths[field]))

    def extraction(self) -> tuple[str, dict[str, str]]:
        """A structure for `json_transform`, and each field's expression over its result `r` and the record `line`.

        Scalars come out as text, because a typed transform would turn a wrong value into a missing one.
        """
        structure: dict[str, Any] = {}
        expressions = {field: f"{literal(value)}::VARCHAR" for field, value in self.constants.items()}
        for field, path in self.paths.items():
            kind = "DOUBLE[]" if field in SCORE_LISTS else "VARCHAR"
            if _place(structure, path, kind):
                expressions[field] = "r" + "".join(f"[{literal(key)}]" for key in path)
            elif field in SCORE_LISTS:
                expressions[field] = f"try(json_extract(line, {self.pointer(field)})::DOUBLE[])"
            else:
                expressions[field] = f"try(json_extract_string(line, {self.pointer(field)}))"
            if field in self.enveloped:
                expressions[field] = f"coalesce({envelope_column(field)}, {expressions[field]})"
        return literal(json.dumps(structure or {"_": "VARCHAR"})), expressions


def envelope_column(field: str) -> str:
    """The input column that carries a field from a Kafka key or header."""
    return f"enveloped_{field.encode().hex()}"


def _place(structure: dict[str, Any], path: Path, kind: str) -> bool:
    """Add a leaf unless a struct cannot hold it: a list index, or a clash with another field's path."""
    if any(not key or key.isdigit() for key in path):
        return False
    for depth, key in enumerate(path, 1):
        if key not in structure and key.lower() in map(str.lower, structure):
            return False
        if depth == len(path):
            return structure.setdefault(key, kind) == kind
        if not isinstance(structure := structure.setdefault(key, {}), dict):
            return False
    return False
