"""How far each Kafka topic has been read, and what was gone before it could be."""

from collections.abc import Sequence

from msgspec import Struct

from calmon.data.history import Gap
from calmon.storage.documents import Document
from calmon.storage.session import Session

# `offsets_lost` looks back one day and quotes the last few.
_GAPS_KEPT = 50


class TopicProgress(Struct):
    """The next offset to read, by partition. `topic_id` tells a recreated topic from the old one."""

    topic_id: str
    offsets: dict[int, int] = {}


PROGRESS = Document("kafka", dict[str, TopicProgress], dict)
GAPS = Document("gaps", list[Gap], list)


def add_gaps(session: Session, gaps: Sequence[Gap]) -> None:
    """Record lost offsets."""
    GAPS.write(session, [*GAPS.read(session), *gaps][-_GAPS_KEPT:])
