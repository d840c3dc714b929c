"""A backlog on a real Kafka broker, read to committed aggregates. No reader's start-up is counted."""

import json
import time

from benchmarks.tools import USUAL_PER_HOUR, new_state, peer, scratch, timed
from tests.support.broker import Broker
from tests.support.processes import Daemon, eventually
from tests.support.traffic import Traffic, lines_of


def run(report, scale):
    streams = [lines_of(table) for table in Traffic(50 * scale, USUAL_PER_HOUR, seed=12).tables()[:2]]
    events = sum(map(len, streams))
    with scratch() as folder, Broker(folder) as broker:
        *topics, config = broker.topics()
        with broker.producer() as producer:
            for topic, lines in zip(topics, streams, strict=True):
                for line in lines:  # keyed, which Quix's join needs
                    producer.send(topic, line, json.loads(line)["request_id"].encode())
        poll = min(float(timed(*peer(None, "bare_poll.py"), broker.address, events, *topics).output) for _ in range(2))
        with Daemon(new_state(folder, "state"), config) as daemon:
            start = time.perf_counter()
            eventually(lambda: daemon.handled() == events, 600, every=max(poll / 10, 0.1))
            ours = events / (time.perf_counter() - start)
        report(f"calmon, {events:,} events", per_second=ours)
        report("bare poll", per_second=events / poll, ratio=ours * poll / events)
        for name, script in (("faust", "faust_idle.py"), ("quix", "quix_join.py")):
            count = events // 4  # they are slow, and their rate is steady by then
            theirs = count / float(timed(*peer(name, script), broker.address, count, *topics).output.split()[-1])
            report(name, per_second=theirs, ratio=ours / theirs)
