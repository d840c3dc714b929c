"""Rendering the views: one to a page for the daemon, or all in one file for a report."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from calmon.alerts.engine import judged_models
from calmon.alerts.rules.table import runbooks
from calmon.dashboard.calibration import reliability_view, thresholds_view
from calmon.dashboard.listings import calibrators_view, health_view, segments_view
from calmon.dashboard.overview import overview
from calmon.dashboard.scope import DEFAULT_RANGE, RANGES, Scope
from calmon.errors import CalmonError
from calmon.jobs.monitor import Monitor
from calmon.schemas.times import HOUR, iso, parse_time

VIEWS: Mapping[str, tuple[str, Callable[[Scope], dict[str, Any]]]] = {
    "overview": ("Overview", overview),
    "reliability": ("Reliability", reliability_view),
    "segments": ("Segments", segments_view),
    "thresholds": ("Thresholds", thresholds_view),
    "calibrators": ("Calibrators", calibrators_view),
    "health": ("Data health", health_view),
    "runbooks": ("Runbooks", lambda scope: {"runbooks": runbooks()}),
}
_NEED_TRAFFIC = ("reliability", "segments", "thresholds")
_SEGMENTS_IN_REPORT = 5


def path_of(view: str) -> str:
    return "/" if view == "overview" else f"/{view}"


@cache
def asset(name: str) -> bytes:
    """Plotly's bundle comes from its Python package, which is never imported."""
    if name != "plotly.min.js":
        return files(__package__).joinpath("static", name).read_bytes()
    spec = find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / name).read_bytes()


def _formatted(pattern: str) -> Callable[[Any], str]:
    return lambda value: "\u2013" if value is None or math.isnan(value) else format(value, pattern)


def _ago(time: str, now: float) -> str:
    minutes = max(now - parse_time(time), 0) / 60
    return (
        f"{minutes:.0f} min"
        if minutes < 90
        else f"{minutes / 60:.0f} h"
        if minutes < 72 * 60
        else f"{minutes / 1440:.0f} days"
    )


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "percent": _formatted(".1%"),
        "decimal": _formatted(".3f"),
        "whole": _formatted(",.0f"),
        "when": lambda time: (
            (time if isinstance(time, str) else iso(time))[:16].replace("T", " ") if time else "\u2013"
        ),
        "ago": _ago,
        "json": lambda value: msgspec.json.encode(value).decode(),
    }
    templates.globals |= {"views": VIEWS, "path_of": path_of, "ranges": RANGES, "default_range": DEFAULT_RANGE}
    return templates


def _section(view: str, scope: Scope) -> dict[str, Any]:
    empty = view in _NEED_TRAFFIC and scope.start >= scope.end
    return {"view": view, "scope": scope, "page": None if empty else VIEWS[view][1](scope)}


def model_names(monitor: Monitor, now: float) -> list[str]:
    """The one that most needs a look comes first: by pages firing, then by recent traffic."""
    snapshot = monitor.evaluator.snapshot(now)
    pages = [
        a.model_version for a in monitor.alert_store.alerts.values() if a.state == "firing" and a.severity == "page"
    ]
    recent = dict.fromkeys(
        [*judged_models(snapshot), *monitor.catalog.versions] or list(monitor.history.hours())[:50], 0.0
    )
    for (name, _), requests in zip(*snapshot.timeline[:2], strict=True):
        if name in recent:
            recent[name] += requests[-24:].sum()
    return sorted(recent, key=lambda name: (-pages.count(name), -recent[name]))


def live_page(view: str, monitor: Monitor, now: float, query: Mapping[str, str], runtime: dict[str, Any]) -> str:
    names = model_names(monitor, now)
    section = _section(view, Scope.of(monitor, now, query, names))
    return _templates().get_template("live.html").render(section, names=names, runtime=runtime, report=None)


def error_page(message: str) -> str:
    return _templates().get_template("error.html").render(message=message)


def report_page(
    monitor: Monitor, now: float, name: str, span: tuple[int, int], runtime: dict[str, Any], kind: str = "Report"
) -> str:
    scope = Scope(monitor, now, name, *span, {})
    sections = [_section(view, scope) for view in VIEWS if view != "runbooks"]
    hurt = [row["slice"] for row in sections[2]["page"]["segments"][0] if row["state"] in ("firing", "miscalibrated")]
    zooms = hurt[:_SEGMENTS_IN_REPORT]
    sections += [_section("overview", scope.within(segment)) for segment in zooms]
    assets = {name: asset(name).decode() for name in ("calmon.css", "calmon.js", "plotly.min.js")}
    return (
        _templates()
        .get_template("report.html")
        .render(scope=scope, sections=sections, zooms=zooms, assets=assets, runtime=runtime, report=kind)
    )


def backtest_page(monitor: Monitor, span: tuple[int, int], model_version: str | None) -> str:
    replayed = monitor.history.hours()
    names = [name for name in [*model_names(monitor, span[1] * HOUR), *replayed] if name in replayed]
    if model_version and model_version not in names:
        raise CalmonError(
            f"the logs have no model version {model_version!r}; they have {', '.join(list(replayed)[:20])}"
        )
    return report_page(monitor, span[1] * HOUR, model_version or names[0], span, {}, "Backtest")
