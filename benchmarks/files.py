"""JSON Lines to hourly records, as whole commands."""

from benchmarks.tools import USUAL_PER_HOUR, calmon, logs, new_state, peer, scratch, timed
from tests.support.traffic import Traffic


def run(report, scale):
    for hours in (1, max(round(100 * scale), 1)):
        with scratch() as folder:
            Traffic(hours, USUAL_PER_HOUR, seed=11).write(folder)
            events = sum(path.read_bytes().count(b"\n") for path in logs(folder)[1::2])
            ours, bare, durable = [], [], []
            for attempt in range(3):
                state = new_state(folder, f"state{attempt}")
                ingest = calmon("ingest", *logs(folder), "--state", state)
                ours.append((ingest.seconds + calmon("hourly", "--json", "--state", state).seconds, ingest))
                bare.append(timed(*peer(None, "bare_duckdb.py"), folder, ":memory:"))
                durable.append(timed(*peer(None, "bare_duckdb.py"), folder, folder / f"bare{attempt}.duckdb"))
            seconds, ingest = min(ours)
            report(
                f"calmon, {events:,} events",
                per_second=events / seconds,
                ingest_alone=events / ingest.seconds,
                MB=ingest.megabytes,
            )
            peers = {
                "DuckDB in memory": min(bare),
                "DuckDB on disk": min(durable),
                "Evidently": timed(*peer("evidently", "evidently_hourly.py"), folder),
            }
            for name, theirs in peers.items():
                report(name, per_second=events / theirs.seconds, MB=theirs.megabytes, ratio=theirs.seconds / seconds)
