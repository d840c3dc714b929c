"""A small intent service, instrumented with calmon. It reads one request a line and prints what it decided.

    python examples/service.py --validation > validation.jsonl
    calmon baseline validation.jsonl --classes order,refund,faq --model-version keywords_v1
    calmon run &
    echo '{"id": "r1", "text": "where is my parcel", "language": "en"}' |
        CALMON_TOKEN=$(cat calmon-state/token) python examples/service.py http://127.0.0.1:8750

A line with `id` and `resolved` is feedback on an earlier request.
"""

import json
import os
import queue
import random
import sys
import threading

import httpx

from calmon import Router

KEYWORDS = {
    "order": {"where", "parcel", "shipped", "tracking"},
    "refund": {"refund", "return", "damaged", "money"},
    "faq": {"how", "hours", "account", "password"},
}


def model(text: str) -> list[float]:
    """Stands in for a real classifier: raw logits, in class order."""
    return [3.0 * len(words & set(text.lower().split())) for words in KEYWORDS.values()]


def ship(url: str, outgoing: queue.Queue[tuple[str, dict[str, object]]]) -> None:
    """Off the request path, so that a slow monitor delays no one. A Kafka producer would do this job too."""
    headers = {"Authorization": f"Bearer {os.environ['CALMON_TOKEN']}"}
    with httpx.Client(base_url=url, headers=headers, transport=httpx.HTTPTransport(retries=3)) as monitor:
        while True:
            path, record = outgoing.get()
            try:
                monitor.post(path, json=record).raise_for_status()
            except httpx.HTTPError as error:
                print(f"a record did not reach calmon: {error}", file=sys.stderr)
            outgoing.task_done()


def serve(url: str) -> None:
    router = Router.connect(url, model_version="keywords_v1")
    outgoing: queue.Queue[tuple[str, dict[str, object]]] = queue.Queue()
    threading.Thread(target=ship, args=(url, outgoing), daemon=True).start()
    for request in map(json.loads, sys.stdin):
        if "resolved" in request:
            outgoing.put(("/v1/feedback", {"request_id": request["id"], "resolved_intent": request["resolved"]}))
            continue
        routed = router.route(model(request["text"]))
        outgoing.put(("/v1/inferences", routed.record(request["id"], text_language=request.get("language"))))
        print(json.dumps({"id": request["id"], "intent": routed.intent, "decision": routed.decision}), flush=True)
    outgoing.join()


def print_validation() -> None:
    """Simulated examples: two keywords each, mostly from the true class."""
    rng = random.Random(0)
    for intent in rng.choices(list(KEYWORDS), k=1000):
        sources = [intent if rng.random() < 0.85 else rng.choice(list(KEYWORDS)) for _ in range(2)]
        text = " ".join(rng.choice(sorted(KEYWORDS[source])) for source in sources)
        print(json.dumps({"label": intent, "logits": model(text)}))


if __name__ == "__main__":
    if sys.argv[1] == "--validation":
        print_validation()
    else:
        serve(sys.argv[1])
