"""A simulated model that never changes, under each condition of real traffic and labelling."""

from calmon.demo.simulator import Simulator
from tests.support import conditions, labelling
from tests.support.traffic import traffic_under

CONDITIONS = ("steady", *conditions.NAMES, *labelling.NAMES, "few-labels")
CONFIG = "retention_days = 90\n"
"""The slowest labels need it."""
SLIP_RATE = 0.016


class Imperfect(Simulator):
    """As in a real model, a few sure answers are wrong whatever the temperature. The true ECE is about 0.015."""

    def draw(self, rng, size, drift=1.0):
        logits, truth = super().draw(rng, size, drift)
        slips = rng.random(size) < SLIP_RATE
        truth[slips] = rng.integers(0, len(self.classes), slips.sum())
        return logits, truth


def healthy_traffic(condition, days, per_hour, label_rate, seed=0):
    """Each condition has a seed, and so a baseline, of its own."""
    traffic = traffic_under(condition, days, seed * len(CONDITIONS) + CONDITIONS.index(condition), per_hour, label_rate)
    return traffic.but(simulator=Imperfect(**vars(traffic.simulator)))
