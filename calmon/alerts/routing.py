"""Which receivers get an alert, and how often."""

from calmon.schemas.alerts import Alert
from calmon.schemas.config import Config
from calmon.schemas.receivers import PagerDuty
from calmon.schemas.times import HOUR

# Unless a route says otherwise. A page comes again within a shift, and what can wait once a day.
REPEAT_HOURS = {"page": 4.0, "ticket": 24.0, "notice": 24.0}


def receivers_for(alert: Alert, config: Config) -> dict[str, float]:
    """Each receiver with its repeat interval in seconds.

    Every route that matches counts. What matches none goes to all receivers, so that no alert is lost to a gap in
    the routes, except that PagerDuty then gets pages only.
    """
    default = REPEAT_HOURS[alert.severity]
    chosen: dict[str, float] = {}
    for route in config.routes:
        if route.matches(alert):
            for name in route.receivers:
                chosen.setdefault(name, (route.repeat_hours or default) * HOUR)
    return chosen or {
        name: default * HOUR
        for name, receiver in config.receivers.items()
        if receiver.catch_all and (alert.severity == "page" or not isinstance(receiver, PagerDuty))
    }
