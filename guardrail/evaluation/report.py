"""Render the HTML report: one file, with no script, that fetches nothing.

Its charts are SVG, drawn without pyplot, whose state is global.
"""

import base64
import io
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from guardrail.base.errors import InputError
from guardrail.evaluation.metrics.ranking import Array
from guardrail.evaluation.metrics.summary import Collector, as_columns
from guardrail.evaluation.results import BASELINES, Evaluation, Metrics
from guardrail.evaluation.tables import leading, tables
from guardrail.policy.settings import Limits
from guardrail.values import images

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_INK, _FAINT = "#333a44", "#d9dde3"
_THUMBNAIL = (320, 240)
_BINS = 20

_Styles = Mapping[str, dict[str, Any]]


def render(evaluation: Evaluation, collector: Collector) -> str:
    """Return the report's HTML."""
    overall, signals = evaluation.overall, as_columns(collector.signals)
    wrong = as_columns(collector.facts)["error_unguarded"]
    lines = _styles(overall, leading(overall, evaluation.signals_read) or collector.lead)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("guardrail.evaluation", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thumbnail"] = _thumbnail
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        collector=collector,
        tables=list(tables(evaluation)),
        banded=next(iter(lines), None),
        risk_coverage=lines and _risk_coverage(overall, lines),
        roc=lines and _roc(signals, wrong, lines),
        distributions={
            n: _distribution(n, signals[n], wrong) for n in overall.signals if n in signals
        },
    )


def _styles(metrics: Metrics, lead: str) -> _Styles:
    """Choose a line style for each charted signal: `lead`, the best others, and baselines."""
    ranked = {name: m.auroc.value for name, m in metrics.signals.items() if m.auroc}
    own = sorted(ranked.keys() - set(BASELINES), key=lambda s: (s != lead, -ranked[s], s))
    lines: dict[str, dict[str, Any]] = {
        name: {"color": colour, "linewidth": 2.2 if name == lead else 1.3}
        for name, colour in zip(own, _COLOURS, strict=False)
    }
    for name, dashes in zip(BASELINES, cycle(("--", "-."))):
        if name in ranked:
            lines[name] = {"color": _INK, "linestyle": dashes, "linewidth": 1.2}
    return lines


def _risk_coverage(metrics: Metrics, lines: _Styles) -> str:
    axes = _axes("Coverage: share of answers kept", "Wrong among those kept")
    for position, (name, line) in enumerate(lines.items()):
        curve = metrics.signals[name].risk_coverage
        coverages = [point.coverage for point in curve]
        axes.plot(coverages, [point.error.value for point in curve], label=name, **line)
        if position == 0:
            lows, highs = zip(*((p.error.low, p.error.high) for p in curve), strict=True)
            axes.fill_between(coverages, lows, highs, color=line["color"], alpha=0.12, linewidth=0)
    if metrics.coverage and metrics.error_allowed:
        point = metrics.coverage.value, metrics.error_allowed.value
        axes.plot(*point, "o", color=_INK, mec="white", ms=9, label="this policy", clip_on=False)
    axes.set_ylim(bottom=0)
    return _with_legend(axes)


def _roc(signals: Mapping[str, Array], wrong: Array, lines: _Styles) -> str:
    axes = _axes("Right answers withheld", "Wrong answers caught")
    axes.plot((0, 1), (0, 1), color=_FAINT)
    for name, line in lines.items():
        usable = ~np.isnan(signals[name] + wrong)
        axes.plot(*roc_curve(wrong[usable], signals[name][usable])[:2], label=name, **line)
    axes.set_ylim(0, 1.005)
    return _with_legend(axes)


def _distribution(signal: str, values: Array, wrong: Array) -> str:
    """A signal's histograms for right, wrong and unlabelled answers."""
    axes = Figure((3.3, 2.1), layout="constrained").subplots()
    low, high = np.nanmin(values), np.nanmax(values)
    margin = 0.5 if np.isclose(low, high) else 0
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    kinds = {"right": wrong == 0, "wrong": wrong == 1, "no label": np.isnan(wrong)}
    for (label, rows), colour in zip(kinds.items(), (*_COLOURS[:2], _INK), strict=True):
        if rows.any():
            counts = np.histogram(values[rows], edges)[0]
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.55, label=label)
    axes.set_title(signal, loc="left", fontsize=10, parse_math=False)
    axes.locator_params(nbins=4)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.legend(frameon=False, fontsize=8)
    return _svg(axes)


def _axes(across: str, up: str) -> Axes:
    axes: Axes = Figure((5.2, 4.6), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up, xlim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(color=_FAINT, linewidth=0.5)
    return axes


def _with_legend(axes: Axes) -> str:
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return _svg(axes)


def _svg(axes: Axes) -> str:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8.5)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return _data_url(svg.getvalue(), "svg+xml")


def _thumbnail(image: str) -> str | None:
    """A small copy of a row's image, unless it is remote or has gone."""
    try:
        picture = images.decode(images.to_url(image, Limits().image_bytes))
    except InputError:
        return None
    picture.thumbnail(_THUMBNAIL)
    picture.save(jpeg := io.BytesIO(), "JPEG")
    return _data_url(jpeg.getvalue(), "jpeg")


def _data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
