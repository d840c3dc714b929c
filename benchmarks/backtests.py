"""Backtests at 1,000 requests an hour, as whole commands."""

from benchmarks.tools import calmon, logs, new_state, scratch
from tests.support.traffic import HOUR, START, Traffic, drift_from, lines_of


def run(report, scale):
    with scratch() as folder:
        state = new_state(folder, "state")
        Traffic(21 * 24, seed=16, change=drift_from(14 * 24)).write(folder)
        result = calmon("backtest", *logs(folder), "--state", state)
        report(
            "21 days, drifting on the 15th",
            seconds=result.seconds,
            MB=result.megabytes,
            said=result.output.splitlines()[-1],
        )
        with open(folder / "inference.jsonl", "wb") as inference, open(folder / "feedback.jsonl", "wb") as feedback:
            for part in range(max(round(5 * scale), 1)):
                for file, table in zip(
                    (inference, feedback),
                    Traffic(73 * 24, seed=17, start=START + part * 73 * 24 * HOUR).tables(),
                    strict=False,
                ):
                    file.write(b"\n".join(lines_of(table)) + b"\n")
        result = calmon("backtest", *logs(folder), "--state", state)
        report("a healthy year", seconds=result.seconds, MB=result.megabytes, said=result.output.splitlines()[-1])
