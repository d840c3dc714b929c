"""How format-1.tar.xz was written. It runs in a checkout of commit 18c753d, with that commit's test helpers:

    python -m tests.upgrades.freeze_format_1 OUTPUT.tar.xz

The archive is frozen: a later release must open it as it is. All of its data is simulated.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import duckdb

from tests.support.broker import Broker
from tests.support.processes import Daemon, cli, cli_json, eventually, free_port
from tests.support.rig import label, record, scored
from tests.support.traffic import HOUR, Traffic, drift_from, lines_of

REPORTS = (
    "hourly",
    "metrics",
    "metrics --by text_language",
    "metrics --by Region",
    "metrics --by top_intent",
    "metrics --by label_source",
    "metrics --by calibrator_version",
    "calibrators list",
    "calibrators show",
    "alerts --all",
    "alerts --history",
    "silence list",
    "runs",
    "quarantine list",
    "status",
)
SETTINGS = """segments = ["text_language", "Region"]
retention_days = 3
[labels]
exclude_sources = ["complaint"]
"""
# Leaves two acknowledged batches waiting in the inbox, and the write-ahead log as a crash would.
STAGE_AND_DIE = """
import os, sys, time
from pathlib import Path
from tests.support.rig import Rig
rig = Rig(Path("calmon-state"), sys.argv[1])
batches = [rig.parse(name, Path(name).read_bytes().splitlines(), time.time()) for name in ("inference", "feedback")]
rig.service.inbox.stage(batches, time.time())
rig.store.database.backup(Path("backup.duckdb"))
os._exit(0)
"""


def encoded(records):
    return [json.dumps(each).encode() for each in records]


def freeze(broker, output):
    end = int(time.time() // HOUR) * HOUR
    traffic = Traffic(84, 50, 0.9, start=end - 84 * HOUR, change=drift_from(24, 2))
    logs = traffic.write(Path("logs"))
    receiver = f'[receivers.r]\ntype = "webhook"\nurl = "http://127.0.0.1:{free_port()}/"\n'
    *topics, kafka = broker.topics()
    daemon = Daemon(Path("calmon-state"), f"{SETTINGS}[server]\nevaluate_seconds = 0.5\n{kafka}{receiver}")
    cli(*traffic.baseline_arguments(logs))
    cli("ingest", "--inference", logs / "inference.jsonl", "--feedback", logs / "feedback.jsonl")
    classes, recently = traffic.simulator.classes, end - 2 * HOUR
    requests = [
        *(scored(f"raw{i}", timestamp=recently + i, logits=[i / 7, 3.14159265, *[0] * 8]) for i in range(20)),
        *(
            scored(f"map{i}", timestamp=recently + i, logits=dict(zip(classes[::-1], range(10), strict=True)))
            for i in range(5)
        ),
        *(
            record(f"raw{i}", timestamp=recently + i, model_version="canary", top_intent=classes[1], Region="EU")
            for i in range(20)
        ),
    ]
    labels = [
        *(label(f"raw{i}", classes[i % 2]) for i in range(10)),
        label("map0", "gift_wrap"),
        label("map1", classes[2], label_source="complaint"),
        label("early", classes[0]),
    ]
    broker.send(topics[0], [*encoded(requests), b"junk"], partition=0)
    broker.send(topics[1], encoded(labels), partition=1)
    waiting = Traffic(1, 30, 1, seed=3, start=end - HOUR, delay_hours=0).tables()[:2]
    with daemon:
        eventually(lambda: daemon.get("/v1/status")["quarantined"])
        eventually(lambda: any(run["outcome"] == "promoted" for run in daemon.get("/v1/runs")))
        eventually(lambda: "purged" in daemon.log.read_text(), 90)
        cli("silence", "add", "--for", "36500d", "--rule", "margin_shift")
    for stream, table in zip(("inference", "feedback"), waiting, strict=True):
        Path(stream).write_bytes(b"\n".join([*lines_of(table), b"{not json"]))
    assert not os.spawnl(os.P_WAIT, sys.executable, sys.executable, "-c", STAGE_AND_DIE, SETTINGS)
    for name in ("lock", "daemon.json", "read-token"):
        Path("calmon-state", name).unlink(missing_ok=True)
    Path("calmon-state/calmon.toml").write_text(SETTINGS + receiver)
    shutil.copytree("calmon-state", "copy")
    expected = {report: cli_json(*report.split(), "--state", "copy") for report in REPORTS}
    with duckdb.connect("copy/calmon.duckdb") as connection:
        expected["offsets"] = json.loads(
            connection.sql("SELECT body FROM documents WHERE name = 'kafka'").fetchall()[0][0]
        )
    Path("expected.json").write_text(json.dumps(expected | {"end": end}))
    Path("extra.jsonl").write_bytes(b"\n".join(encoded(requests)))
    with tarfile.open(output, "w:xz") as archive:
        for name in ("calmon-state", "backup.duckdb", "expected.json", "extra.jsonl", "logs/inference.jsonl"):
            archive.add(name)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    os.environ["PYTHONPATH"] = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(tempfile.mkdtemp(dir=scratch))) as running:
        os.chdir(scratch)
        freeze(running, target)
