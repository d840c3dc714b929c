"""Which calibrator the routers are really using. Rules, status and the dashboard all ask here."""

from collections import Counter

import numpy as np

from calmon.data.catalog import ModelVersion
from calmon.data.history import Timeline

# The newest hour may have only just begun, so the one before it counts too.
_RECENT_HOURS = 2
# Of two hours that hold a swap, the new calibrator has about half. A quarter allows for a slow roll-out.
_ADOPTED_SHARE = 0.25


def recent_shares(model: ModelVersion, timeline: Timeline) -> dict[str, float]:
    """Each calibrator's share of the model version's latest hours with traffic. Empty if it has none."""
    mine = [row for row, (name, _) in enumerate(timeline.names) if name == model.name]
    hours = np.flatnonzero(timeline.requests[mine].sum(0))[-_RECENT_HOURS:]
    requests: Counter[str] = Counter()
    for row in mine:
        logged = timeline.names[row][1]
        requests[model.calibrator_for(logged).calibrator_version] += timeline.requests[row, hours].sum()
    total = requests.total()
    return {version: float(count / total) for version, count in requests.items() if total}


def serving_calibrator(model: ModelVersion, timeline: Timeline, intended: str) -> str:
    """`intended` once routers have taken it up; until then, the calibrator that they use most."""
    shares = recent_shares(model, timeline)
    if not shares or shares.get(intended, 0) >= _ADOPTED_SHARE:
        return intended
    return max(shares, key=shares.__getitem__)
