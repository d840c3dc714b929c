"""The `Router` of release 0.1.0 reads what this build publishes, and routes as this build's does."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import Daemon, cli, cli_json, need

ROOT = Path(__file__).parents[2]
RELEASE = "18c753d"
MODEL = "intent_v1"
CLASSES = ["faq", "order", "refund"]
# A service. It routes the same logits through a router for each source, one at a time and as a batch.
SERVICE = """
import json, sys, tempfile
from datetime import UTC, datetime
import calmon

job = json.load(sys.stdin)
time = datetime(2026, 4, 21, tzinfo=UTC)
records = {}
for name, source in job["sources"].items():
    # An empty cache, so that a source that cannot be read is an error.
    with calmon.Router.connect(source, job["model"], cache_dir=tempfile.mkdtemp(dir=".")) as router:
        batch = router.route_batch(job["logits"])
        routed = [router.route(row) for row in job["logits"]] + [batch[row] for row in range(len(batch))]
        records[name] = [each.record("r1", time) for each in routed]
json.dump({"package": calmon.__file__, "records": records}, sys.stdout)
"""


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    """A folder with the release's `calmon` package. A shallow clone or a source archive lacks the commit."""
    git = [need("git"), "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], capture_output=True, check=False).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this checkout lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.check_output([*git, "archive", RELEASE, "calmon"])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def routed_by(build, sources, logits):
    """For each source, the records of a service that imports calmon from the folder `build`."""
    job = json.dumps({"sources": sources, "model": MODEL, "logits": logits})
    environment = os.environ | {"PYTHONPATH": str(build)}
    answer = json.loads(
        subprocess.check_output([sys.executable, "-c", SERVICE], input=job, env=environment, text=True, timeout=60)
    )
    assert Path(answer["package"]).samefile(build / "calmon" / "__init__.py")
    return answer["records"]


def write_validation(path):
    """Write a sample whose true temperature is 2, and return some of its logits."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (600, len(CLASSES)))
    labels = (logits / 2 + random.gumbel(size=logits.shape)).argmax(1)
    rows = [{"label": CLASSES[label], "logits": row} for label, row in zip(labels, logits.tolist(), strict=True)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return logits[:100].tolist()


@pytest.mark.parametrize("promoted", [None, "temperature", "bias"])
def test_an_old_router_routes_as_a_new_one_by_folder_and_by_url(old_release, tmp_path, promoted):
    state = tmp_path / "state"
    validation = tmp_path / "validation.jsonl"
    logits = write_validation(validation)
    sample = [validation, "--classes", ",".join(CLASSES), "--model-version", MODEL, "--state", state]
    cli("baseline", *sample, "--temperature", 1.3)
    (baseline,) = cli_json("calibrators", "show", "--state", state)
    if promoted:
        cli("fit", *sample, "--method", promoted, "--promote")
    (active,) = cli_json("calibrators", "show", "--state", state)
    assert (active == baseline) == (promoted is None)

    with Daemon(state) as daemon:
        sources = {"folder": str(state), "url": daemon.url}
        old = routed_by(old_release, sources, logits)
        new = routed_by(ROOT, sources, logits)

    for source in sources:
        assert {record["calibrator_version"] for record in old[source]} == {active["calibrator_version"]}
        assert {record["decision"] for record in old[source]} == {"auto_route", "clarify", "fallback"}
        assert old[source] == new[source]
