"""HTTP ingest, until the last record is in the aggregates. The clients share the machine with the daemon."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.tools import USUAL_PER_HOUR, calmon, logs, new_state, scratch
from tests.support.processes import TOKEN, Daemon
from tests.support.traffic import Traffic


def post_all(daemon, bodies, clients):
    """`bodies` are (path, bytes) pairs. Returns the seconds that it took."""

    def client(mine):
        connection = http.client.HTTPConnection(daemon.address)
        for path, body in mine:
            connection.request("POST", path, body, {"Authorization": f"Bearer {TOKEN}"})
            response = connection.getresponse()
            assert response.status == 200 and response.read()
        connection.close()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, [bodies[i::clients] for i in range(clients)]))
    daemon.handled()
    return time.perf_counter() - start


def run(report, scale):
    with scratch() as folder:
        Traffic(50 * scale, USUAL_PER_HOUR, seed=13).write(folder)
        streams = dict(
            zip(
                ("/v1/inferences", "/v1/feedback"),
                (path.read_bytes().splitlines() for path in logs(folder)[1::2]),
                strict=True,
            )
        )
        events = sum(map(len, streams.values()))
        files = events / calmon("ingest", *logs(folder), "--state", new_state(folder, "files")).seconds
        report(f"file ingest, {events:,} events", per_second=files)
        for size, clients, most in ((1000, 1, events), (1000, 8, events), (1, 50, int(20_000 * scale))):
            bodies = [
                (path, b"\n".join(lines[i : i + size]))
                for path, lines in streams.items()
                for i in range(0, min(len(lines), most), size)
            ]
            with Daemon(new_state(folder, f"state{size}-{clients}")) as daemon:
                rate = 1 / post_all(daemon, bodies, clients) * daemon.handled()
            report(f"batches of {size:,} from {clients} client(s)", per_second=rate, ratio=rate / files)
