"""Settings for where alerts go."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from calmon.errors import CalmonError
from calmon.schemas.alerts import Matcher

Url = Annotated[str, Meta(pattern=r"^https?://[^\s/@]+(/\S*)?$")]


class Secret(Struct, forbid_unknown_fields=True):
    """Names where a secret is kept, so that the config never holds one. It is read at each use."""

    env: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.file is None):
            raise ValueError("a secret takes exactly one of `env` and `file`")

    def read(self) -> str:
        try:
            value = os.environ.get(self.env, "") if self.env else Path(self.file or "").read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError):
            raise CalmonError(f"cannot read the secret in {self.file}") from None
        if not value.strip():
            raise CalmonError(f"the secret in {'$' + self.env if self.env else self.file} is not set")
        return value.strip()


class _Receiver(Struct, tag_field="type", kw_only=True, forbid_unknown_fields=True):
    catch_all: bool = True
    """Whether it also gets what no route matches."""


class Webhook(_Receiver, tag="webhook"):
    url: Url | Secret
    token: Secret | None = None


class Slack(_Receiver, tag="slack"):
    url: Secret


class PagerDuty(_Receiver, tag="pagerduty"):
    routing_key: Secret
    url: Url = "https://events.pagerduty.com/v2/enqueue"


class Alertmanager(_Receiver, tag="alertmanager"):
    """One instance. List each member of a cluster as a receiver of its own."""

    url: Url | Secret
    token: Secret | None = None
    resend_seconds: Annotated[float, Meta(gt=0)] = 60


class KafkaTopic(_Receiver, tag="kafka"):
    topic: str


Receiver = Webhook | Slack | PagerDuty | Alertmanager | KafkaTopic


class Route(Matcher, kw_only=True):
    receivers: Annotated[list[str], Meta(min_length=1)]
    repeat_hours: Annotated[float, Meta(gt=0)] | None = None
