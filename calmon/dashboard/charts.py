"""Plotly figures, as plain data. Plotly reads some markup in text, so names that users chose are escaped."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from calmon.calibration.scores import Array
from calmon.schemas.alerts import Alert

Figure = dict[str, Any]
BLUE, ORANGE, GREEN, RED, GREY, PURPLE = "#2166ac", "#d9730d", "#1b7f5c", "#c0272d", "#7b8491", "#7a4fb5"


def _plain(values: Array | Sequence[Any]) -> list[Any]:
    return values.round(5).tolist() if isinstance(values, np.ndarray) else list(values)


def line(
    name: str, x: Array | Sequence[Any], y: Array | Sequence[Any], colour: str, dash: str = "solid", **more: Any
) -> Figure:
    gappy = len(y) < 3 or bool(np.isnan(np.array(y, float)).any())
    style = {"line": {"color": colour, "width": 2, "dash": dash}, "marker": {"size": 4}}
    return (
        {"name": escape(name), "x": _plain(x), "y": _plain(y), "mode": "lines+markers" if gappy else "lines"}
        | style
        | more
    )


def band(x: Sequence[str], interval: Array, colour: str) -> Figure:
    """One closed shape for each unbroken run, so that hours with no labels stay empty."""
    known, xs, ys = ~np.isnan(interval[:, 0]), list[Any](), list[Any]()
    for run in np.split(np.arange(len(x)), np.flatnonzero(np.diff(known)) + 1):
        if len(run) and known[run[0]]:
            xs += [*(x[i] for i in (*run, *run[::-1])), None]
            ys += [*_plain(interval[run, 1]), *_plain(interval[run[::-1], 0]), None]
    look = {"fill": "toself", "fillcolor": colour + "26", "line": {"width": 0}, "mode": "lines", "hoverinfo": "skip"}
    return {"name": "95% interval", "x": xs, "y": ys} | look


def bars(name: str, x: Array, y: Array, colour: str) -> Figure:
    return {"type": "bar", "name": escape(name), "x": _plain(x), "y": _plain(y), "marker": {"color": colour}}


def level(y: float, text: str, colour: str = RED) -> Figure:
    label = {
        "text": text,
        "textposition": "end",
        "xanchor": "right",
        "yanchor": "bottom",
        "font": {"size": 11, "color": colour},
    }
    return {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": y,
        "y1": y,
        "line": {"color": colour, "width": 1, "dash": "dash"},
        "label": label,
    }


def upright(x: float | str, colour: str, dash: str = "dot") -> Figure:
    return {
        "type": "line",
        "yref": "paper",
        "x0": x,
        "x1": x,
        "y0": 0,
        "y1": 1,
        "line": {"color": colour, "width": 1.5, "dash": dash},
    }


def figure(traces: Sequence[Figure], x: Figure, y: Figure, shapes: Sequence[Figure] = (), **layout: Any) -> Figure:
    return {"data": list(traces), "layout": {"xaxis": x, "yaxis": y, "shapes": list(shapes)} | layout}


def axis(title: str = "", percent: bool = False, **more: Any) -> Figure:
    return (
        {"title": {"text": title}}
        | ({"tickformat": ".1~%", "hoverformat": ".1%"} if percent else {"hoverformat": ".3f"})
        | more
    )


def over_time(
    traces: Sequence[Figure], span: Sequence[str], y: Figure, events: Sequence[Alert], shapes: Sequence[Figure] = ()
) -> Figure:
    """Pages, tickets and swaps are marked along the top; hovering names them."""
    kinds = (
        ("ticket", ORANGE, "circle", [e for e in events if e.state == "firing" and e.severity == "ticket"]),
        ("page", RED, "triangle-down", [e for e in events if e.state == "firing" and e.severity == "page"]),
        ("swap", GREEN, "diamond", [e for e in events if e.rule in ("calibrator_promoted", "calibrator_rolled_back")]),
    )
    marks = [
        {
            "name": name,
            "x": [event.since for event in found],
            "y": [1] * len(found),
            "yaxis": "y2",
            "mode": "markers",
            "marker": {"color": colour, "symbol": symbol, "size": 7 if name == "ticket" else 10},
            "text": [escape(event.rule) for event in found],
            "hovertemplate": "%{text}<extra></extra>",
            "cliponaxis": False,
        }
        for name, colour, symbol, found in kinds
        if found
    ]
    uprights = [upright(event.since, colour) for _, colour, _, found in kinds[1:] for event in found]
    hidden = {"overlaying": "y", "range": [0, 1], "visible": False}
    x = {"type": "date", "range": list(span), "showgrid": False}
    return figure([*traces, *marks], x, y, [*shapes, *uprights], yaxis2=hidden, hovermode="x unified")
