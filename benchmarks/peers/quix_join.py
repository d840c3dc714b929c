"""Quix Streams: join labels to requests by key, and count both by hour, with its state on disk."""

import sys
import tempfile
import time
import uuid
from datetime import datetime, timedelta

from quixstreams import Application
from quixstreams.dataframe.windows import Count

broker, count, topics = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
times = []


def event_time(value, *_):
    return int(datetime.fromisoformat(value["timestamp"]).timestamp() * 1000)


def progress(*_):
    times.append(time.perf_counter())
    if len(times) == count:
        app.stop()


with tempfile.TemporaryDirectory() as state:
    options = {"auto_offset_reset": "earliest", "state_dir": state, "loglevel": "ERROR", "use_changelog_topics": False}
    app = Application(broker, consumer_group=uuid.uuid4().hex, on_message_processed=progress, **options)
    requests, labels = (app.dataframe(app.topic(topic, timestamp_extractor=event_time)) for topic in topics)
    grace = timedelta(days=14)
    joined = labels.join_asof(requests, on_merge="keep-left", grace_ms=grace)
    for name, frame in (("requests", requests), ("labels", joined)):
        # Windows are per key. A count across keys would add a repartition topic, which it is spared.
        frame.tumbling_window(timedelta(hours=1), grace, name=name).agg(count=Count()).current()
    app.run()
print(time.perf_counter() - times[0])
