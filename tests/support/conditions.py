"""What real traffic does to a model that has not changed: cycles, popular queries, a skewed mix and weather.

Each condition turns some requests into copies of others, so it can be laid over any scenario.
"""

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, softmax

NAMES = ("cycle", "popular", "skew", "weather")

# How busy each time of day is, by hour. The evening's peak is ten times the small hours.
_VOLUME_BY_HOUR = {0: 0.3, 3: 0.1, 6: 0.2, 9: 0.7, 14: 0.8, 19: 1.0, 24: 0.3}
_WEEKEND_VOLUME = 0.6
_NIGHT_ENDS = 6
_NIGHT_SHARE = 0.25  # of the night's requests are about one class
_WEEKEND_SHARE = 0.2  # of the weekend's are about two others
_POPULAR_QUERIES = 20
_POPULAR_SHARE = 0.3  # by Zipf's law, the first query is then a twelfth of its day
# Weather multiplies a share, such as the error rate, by exp(level). On a usual day that is a fifth up or down.
_WEATHER_SCALE = 0.15
_WEATHER_TAIL = 4  # Student's degrees of freedom: a few days in a season are storms
_WEATHER_PERSISTENCE = 0.4  # of a day's level is left the next day
_WORST_WEATHER = 1.1  # no storm more than triples a share
_SURE = 0.8  # the default threshold for auto-routing
# The wandering stream goes far from its baseline within two months, and never settles.
_ONSET_DAYS = 60
_SCALE_DRIFT = 1.1  # the honest temperature ends about exp(1.1), or three times, higher
_ODDS_DRIFT = 1.0
_SEASON_DAYS = 70


def with_cycles(hours, length, start):
    """Evenly spread `hours` since the time `start`, moved so that nights and weekends are quiet."""
    grid = np.linspace(0, length, int(length * 12) + 2)
    clock = start / 3600 + grid
    volume = np.interp(clock % 24, list(_VOLUME_BY_HOUR), list(_VOLUME_BY_HOUR.values()))
    volume[_is_weekend(clock)] *= _WEEKEND_VOLUME
    passed = np.r_[0, volume[:-1].cumsum()]
    return np.interp(hours / length, passed / passed[-1], grid)


def apply(names, draw, start, changed):
    """Lay conditions over a `Draw`. Requests that a scenario `changed` are only ever copied to each other."""
    assert set(names) <= set(NAMES), names
    clock = start / 3600 + draw.hours
    errors = _weather(draw.rng, draw.hours)
    doubt = _weather(draw.rng, draw.hours)
    for rows in (~changed, changed):
        if not rows.any():
            continue
        if "skew" in names:
            _skew(draw, rows)
        if "cycle" in names:
            _cycle(draw, rows, clock)
        if "weather" in names:
            confidence = softmax(draw.logits / draw.simulator.temperature, axis=1).max(1)
            _sway(draw, rows, confidence < _SURE, doubt)
            _sway(draw, rows, draw.logits.argmax(1) != draw.truth, errors)
        if "popular" in names:
            _popular(draw, rows, clock)


def wander(draw):
    """A scenario for a binary model: its honest temperature and its base rate both move for good."""
    days = draw.hours / 24
    onset = np.minimum(days / _ONSET_DAYS, 1)
    phases = draw.rng.uniform(0, 2 * np.pi, (2, 1))
    scale_season, odds_season = np.sin(2 * np.pi * days / _SEASON_DAYS + phases)
    scale = np.exp(_SCALE_DRIFT * onset * (1 + scale_season / 3))
    shift = _ODDS_DRIFT * onset * (1 + odds_season / 2)
    odds = (draw.logits[:, 1] - draw.logits[:, 0]) / draw.simulator.temperature
    draw.truth[:] = draw.rng.random(len(days)) < expit(odds / scale + shift)


def _is_weekend(clock):
    thursday = 3  # the epoch's day of the week, with Monday as 0
    return (clock // 24 + thursday) % 7 >= 5


def _some(draw, rows, share):
    return rows & (draw.rng.random(len(rows)) < share)


def _zipf(size):
    weights = 1 / np.arange(1, size + 1)
    return weights / weights.sum()


def _skew(draw, rows):
    """The true classes follow Zipf's law, where the validation set has them even."""
    shares = _zipf(draw.logits.shape[1])[draw.truth[rows]]
    draw.copy(rows, draw.rng.choice(np.flatnonzero(rows), rows.sum(), p=shares / shares.sum()))


def _cycle(draw, rows, clock):
    last = draw.logits.shape[1] - 1
    draw.resample(_some(draw, rows & (clock % 24 < _NIGHT_ENDS), _NIGHT_SHARE), rows & (draw.truth == last))
    draw.resample(_some(draw, rows & _is_weekend(clock), _WEEKEND_SHARE), rows & (draw.truth < 2))


def _popular(draw, rows, clock):
    """Each day has its own popular queries. A query gets the same answer, right or wrong, each time."""
    repeats = _some(draw, rows, _POPULAR_SHARE)
    day = np.unique(clock[repeats] // 24, return_inverse=True)[1]
    queries = draw.rng.choice(np.flatnonzero(rows), (day.max(initial=0) + 1, _POPULAR_QUERIES))
    rank = draw.rng.choice(_POPULAR_QUERIES, len(day), p=_zipf(_POPULAR_QUERIES))
    draw.copy(repeats, queries[day, rank])


def _weather(rng, hours):
    """A factor near 1 for each request. It changes about once a day, at any time of day, and always comes back."""
    days = int(hours.max(initial=0) // 24) + 2
    shocks = _WEATHER_SCALE * rng.standard_t(_WEATHER_TAIL, days)
    levels = lfilter([1], [1, -_WEATHER_PERSISTENCE], shocks).clip(-_WORST_WEATHER, _WORST_WEATHER)
    ends = 24 * (np.arange(days) + rng.random(days))
    return np.exp(levels)[ends.searchsorted(hours)]


def _sway(draw, rows, kind, factor):
    """Make requests of one `kind` `factor` times as common."""
    share = kind[rows].mean()
    joining = _some(draw, rows & ~kind, (factor - 1) * share / (1 - share))
    leaving = _some(draw, rows & kind, 1 - factor)
    draw.resample(joining, rows & kind)
    draw.resample(leaving, rows & ~kind & ~joining)
