"""Fourteen days at the usual rate and at ten times it: memory, disk, and ingest into the full store."""

from benchmarks.stored import backtest, load
from benchmarks.tools import USUAL_PER_HOUR, Stamped, calmon, logs, new_state, scratch


def run(report, scale):
    for factor in (1, 10):
        per_hour = int(factor * USUAL_PER_HOUR * scale)
        stamped = Stamped(per_hour, 14 * 24)
        with scratch() as folder:
            state = load(report, folder, stamped)
            backtest(report, folder, stamped, state)

            # The same new requests go into both stores. The full one's labels reach back over all of its days.
            new_hours = range(14 * 24, 14 * 24 + 100 // factor)
            labels = b"".join(stamped.stream(1, new_hours))
            with open(folder / "inference.jsonl", "wb") as file:
                file.writelines(stamped.stream(0, new_hours))
            (folder / "feedback.jsonl").write_bytes(labels)
            empty = calmon("ingest", *logs(folder), "--state", new_state(folder, "empty"))
            (folder / "feedback.jsonl").write_bytes(stamped.late_labels(labels.count(b"\n")))
            full = calmon("ingest", *logs(folder), "--state", state)
            events = per_hour * len(new_hours) + labels.count(b"\n")
            report(
                f"{events:,} more events",
                into_empty=events / empty.seconds,
                into_full=events / full.seconds,
                ratio=empty.seconds / full.seconds,
                MB=full.megabytes,
            )
