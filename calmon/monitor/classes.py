"""Matching the class names in records to a model's classes, and putting scores in class order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from calmon.calibration.sample import Categories
from calmon.calibration.scores import LOG_ZERO, Array
from calmon.data.columns import categories, lengths_of, numbers, present, whole

REST = "\x00"
"""Among named scores, the entry for the probability that a ranking leaves to the classes that it omits."""
_YES_NO = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}


def fold(name: str) -> str:
    """A name without its letter case and width, its spacing, a full stop or a spreadsheet's `.0`."""
    plain = unicodedata.normalize("NFKC", name).strip().casefold().removesuffix(".")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", plain))


@lru_cache(maxsize=256)
def _lookup(classes: tuple[str, ...]) -> dict[str, int]:
    spellings = Counter(map(fold, classes))
    loose = {fold(name): index for index, name in enumerate(classes) if spellings[fold(name)] == 1}
    # True and 1 name the positive class, unless the classes themselves are numbers or use these words otherwise.
    if len(classes) == 2 and all(
        _YES_NO.get(name, -1 if name.isdecimal() else index) == index for name, index in loose.items()
    ):
        loose = _YES_NO | loose
    return loose | {name: index for index, name in enumerate(classes)}


def class_indices(names: Sequence[str], classes: tuple[str, ...]) -> Array:
    """Each name's class, or -1."""
    lookup = _lookup(classes)
    return np.array([lookup[name] if name in lookup else lookup.get(fold(name), -1) for name in names], np.intp)


def class_of(column: Categories, classes: tuple[str, ...]) -> Array:
    return class_indices(column.names, classes)[column.codes]


def canonical(column: Categories, classes: tuple[str, ...]) -> Categories:
    """Classes under their own spelling; other names as they are."""
    indices = class_indices(column.names, classes).tolist()
    return column.renamed(classes[i] if i >= 0 else name for name, i in zip(column.names, indices, strict=True))


def aligned(rows: pa.Table, classes: tuple[str, ...]) -> tuple[Array, Array]:
    """Which rows have logits that fit the classes, and those logits as a matrix in class order."""
    width, lengths, named = len(classes), lengths_of(rows["logits"]), present(rows["names"])
    values, fits = numbers(whole(rows["logits"]).flatten()), ~named & (lengths == width)
    if len(values) == fits.sum() * width:
        return fits, values.reshape(-1, width)
    # A ranking can be far shorter than the class list, so the matrix has a row only where one is needed.
    candidates = np.flatnonzero(fits | named)
    matrix = np.full((len(candidates), width), np.nan)
    matrix[fits[candidates]] = values[fits.repeat(lengths)].reshape(-1, width)
    if named.any():
        owner, values = np.flatnonzero(named[candidates]).repeat(lengths[named]), values[named.repeat(lengths)]
        names = categories(whole(rows["names"]).flatten())
        column, is_rest = class_of(names, classes), np.array([name == REST for name in names.names])[names.codes]
        matrix[owner[column >= 0], column[column >= 0]] = values[column >= 0]
        missing, rest = np.isnan(matrix).sum(1), np.full(len(matrix), np.nan)
        rest[owner[is_rest]] = values[is_rest]
        each = np.maximum(rest - np.log(np.maximum(missing, 1)), LOG_ZERO)
        matrix = np.where(np.isnan(matrix), each[:, None], matrix)
        listed = np.bincount(owner[~is_rest], minlength=len(matrix))
        fits[candidates] |= (listed == width - missing) & (listed > 0) & ~np.isnan(matrix).any(1)
    return fits, matrix[fits[candidates]]
