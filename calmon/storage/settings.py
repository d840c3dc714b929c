"""The settings that the stored sums were worked out under."""

from calmon.schemas.config import AggregateSettings
from calmon.storage.documents import Document

SETTINGS = Document("tally_settings", AggregateSettings, AggregateSettings)
