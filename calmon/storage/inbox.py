"""Parsed batches that were acknowledged and wait for the join."""

import sys
from collections.abc import Mapping, Sequence

from calmon.data.parsed import Parsed
from calmon.storage import blobs
from calmon.storage.session import Reader, Session


def add(session: Session, batches: Mapping[int, Parsed]) -> None:
    """Store batches by id."""
    blobs.add(session, "inbox", {number: batch.pack() for number, batch in batches.items()})


def waiting(reader: Reader) -> dict[int, Parsed]:
    """Every batch by id, oldest first."""
    return {number: Parsed.unpack(packed) for number, packed in blobs.between(reader, "inbox", 0, sys.maxsize).items()}


def remove(session: Session, ids: Sequence[int]) -> None:
    """Delete batches."""
    session.run("DELETE FROM inbox WHERE id IN (SELECT unnest($1::BIGINT[]))", list(ids))
