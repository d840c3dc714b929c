"""The simulated shop that `calmon simulate` runs."""

import logging
import signal
import sys
import time
from contextlib import suppress

import httpx
import msgspec
import numpy as np

from calmon.calibration.scores import Array
from calmon.cli.state_client import StateClient
from calmon.client.router import Router
from calmon.demo.simulator import MODEL, Simulator, simulated_records
from calmon.demo.story import DRIFT
from calmon.errors import CalmonError, UnavailableError
from calmon.jobs.baseline import baseline_of
from calmon.monitor.kafka.client import publish
from calmon.schemas.times import DAY

log = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)

_HISTORY_PER_DAY = 12_000


def run_shop(client: StateClient, url: str, per_second: float, seconds: float | None) -> None:
    rng, simulator, config = np.random.default_rng(), Simulator(), client.config
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    new = MODEL not in client.setup().catalog.versions
    if new:
        artifact, reference = baseline_of(
            simulator.validation(rng), MODEL, config, simulator.temperature, "temp_scaler_v1"
        )
        client.call("POST", "/local/baseline", artifact=artifact, reference=reference)
    token = client.folder.token("CALMON_TOKEN", "token")

    def send(times: Array, drift: float) -> None:
        streams = simulated_records(simulator, router, rng, times, drift)
        for path, topic, records in zip(
            ("inferences", "feedback"),
            (config.kafka.inference_topic, config.kafka.feedback_topic),
            streams,
            strict=True,
        ):
            if config.kafka.brokers:
                publish(config.kafka, topic, [(record["request_id"], record) for record in records])
                continue
            try:
                body = msgspec.json.Encoder().encode_lines(records)
                httpx.post(
                    f"{url.rstrip('/')}/v1/{path}",
                    content=body,
                    headers={"Authorization": f"Bearer {token}"},
                    timeout=60,
                ).raise_for_status()
            except httpx.HTTPError as error:
                raise UnavailableError(f"the daemon did not take the records: {error}") from None

    with (
        Router.connect(url, MODEL, token=token, cache_dir=client.folder.path / "router-cache") as router,
        suppress(KeyboardInterrupt),
    ):
        start = last = time.time()
        for days_ago in range(5, 0, -1) if new else ():
            send(start - DAY * (days_ago - np.sort(rng.random(_HISTORY_PER_DAY))), DRIFT if days_ago <= 3 else 1.0)
        log.info("serving simulated traffic with %s, T = %.2f", router.calibrator_version, router.temperature or 0)
        while seconds is None or time.time() - start < seconds:
            time.sleep(1)
            times, last = (
                np.sort(rng.uniform(last, now := time.time(), max(rng.poisson(per_second * (now - last)), 1))),
                now,
            )
            try:
                send(times, DRIFT)
            except CalmonError as error:
                log.warning("%s", error)
