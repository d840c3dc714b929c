"""Publishing hourly records to a topic: once when the hour ends, and again whenever it is restated."""

import pyarrow as pa

from calmon.monitor.kafka.client import publish
from calmon.monitor.pipeline import Pipeline
from calmon.reports.hourly import hourly_records
from calmon.schemas.config import Kafka
from calmon.schemas.times import HOUR, hour_of, iso

_CHANGED = """
    FROM (
        SELECT model, hour,
            concat_ws(' ', sum(requests), sum(matched), sum(labels), sum(correct), sum(scored)) AS fingerprint
        FROM sums WHERE field = '' AND hour < $1 GROUP BY ALL HAVING sum(requests) > 0
    ) ANTI JOIN published USING (model, hour, fingerprint) ORDER BY hour LIMIT 5000"""


def publish_hours(pipeline: Pipeline, settings: Kafka, now: float) -> None:
    """Keys are `MODEL_VERSION/WINDOW_START`, so a compacted topic keeps the latest record of each hour."""
    changed = pipeline.database.rows(_CHANGED, hour_of(now)) if settings.hourly_topic else []
    if not changed or not settings.hourly_topic:
        return
    wanted = {(model, iso(hour * HOUR)) for model, hour, _ in changed}
    records = [
        r
        for r in hourly_records(
            pipeline.history, pipeline.catalog, pipeline.database, None, changed[0][1], changed[-1][1] + 1
        )
        if (r.model_version, r.window_start) in wanted
    ]
    publish(settings, settings.hourly_topic, [(f"{r.model_version}/{r.window_start}", r) for r in records])
    sent = pa.table(list(zip(*changed, strict=True)), ["model", "hour", "fingerprint"])
    with pipeline.database.write() as transaction:
        transaction.run(
            "DELETE FROM published USING sent WHERE (published.model, published.hour) = (sent.model, sent.hour)",
            sent=sent,
        )
        transaction.append("published", sent)
