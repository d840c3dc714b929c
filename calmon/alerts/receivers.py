"""Sending to one receiver. A failure says whether a retry could help, and never holds a URL or a secret."""

import logging
from collections.abc import Sequence

import httpx
import msgspec

from calmon.alerts import messages
from calmon.errors import CalmonError
from calmon.schemas.alerts import Alert
from calmon.schemas.config import Kafka
from calmon.schemas.receivers import Alertmanager, KafkaTopic, PagerDuty, Receiver, Secret, Slack, Webhook

TIMEOUT_SECONDS = 10
_RATE_LIMIT_SECONDS = 30.0

# httpx logs each URL that it calls, and a Slack URL is a secret.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("httpcore").setLevel(logging.WARNING)


class DeliveryError(CalmonError):
    def __init__(self, reason: str, retry: bool = True, after: float = 0) -> None:
        super().__init__(reason)
        self.retry, self.after = retry, after


def check_secrets(name: str, receiver: Receiver) -> None:
    for value in msgspec.structs.astuple(receiver):
        if isinstance(value, Secret):
            try:
                value.read()
            except CalmonError as error:
                raise CalmonError(f"receiver {name}: {error}") from None


def send(receiver: Receiver, alerts: Sequence[Alert], kafka: Kafka, now: float) -> None:
    """Only Alertmanager takes more than one alert at a time."""
    try:
        match receiver:
            case Webhook():
                _post(_text(receiver.url), messages.webhook(alerts[0]), receiver.token)
            case Slack():
                _post(receiver.url.read(), messages.slack(alerts[0]))
            case PagerDuty():
                _post(receiver.url, messages.pagerduty(alerts[0], receiver.routing_key.read()))
            case Alertmanager():
                body = [messages.alertmanager(alert, now, 10 * receiver.resend_seconds) for alert in alerts]
                _post(
                    _text(receiver.url).rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts",
                    body,
                    receiver.token,
                )
            case KafkaTopic():
                from calmon.monitor.kafka.client import publish

                publish(kafka, receiver.topic, [(alerts[0].key, messages.webhook(alerts[0]))])
    except DeliveryError:
        raise
    except CalmonError as error:
        raise DeliveryError(str(error)) from None


def _text(value: str | Secret) -> str:
    return value.read() if isinstance(value, Secret) else value


def _post(url: str, body: object, token: Secret | None = None) -> None:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token.read()}"} if token else {})
    try:
        with httpx.stream(
            "POST", url, content=msgspec.json.encode(body), headers=headers, timeout=TIMEOUT_SECONDS
        ) as response:
            status, wait = response.status_code, response.headers.get("Retry-After", "")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise DeliveryError(f"the request failed ({type(error).__name__})") from None
    if status >= 300:
        after = min(float(wait), 3600) if wait.isdecimal() else _RATE_LIMIT_SECONDS * (status == 429)
        raise DeliveryError(f"the receiver answered {status}", status in (408, 429) or status >= 500, after)
