"""How often the 95% intervals hold the truth."""

from calmon.demo.simulator import Simulator
from tests.support.windows import interval_quality


def run(report, scale):
    for biased in (False, True):
        for labels in (20, 100, 500, 2400):
            healthy, drifted = (
                interval_quality(Simulator(), labels, drift, biased, int(4000 * scale)) for drift in (1.0, 1.6)
            )
            name = f"{labels:,} {'biased' if biased else 'uniform'} labels, the worse of healthy and drifted"
            report(
                name,
                accuracy=min(healthy[0], drifted[0]),
                ece=min(healthy[1], drifted[1]),
                healthy_ece_half_width=healthy[2],
            )
