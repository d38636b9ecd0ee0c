"""The HTML report: one file, with no script, that fetches nothing."""

import base64
import io
from importlib.resources import files

import jinja2

from guardrail.base.errors import InputError
from guardrail.evaluation import charts
from guardrail.evaluation.collector import Collector
from guardrail.evaluation.results import Evaluation
from guardrail.evaluation.tables import cell, tables, thresholds
from guardrail.policy.settings import Limits
from guardrail.values import images

_THUMBNAIL = (320, 240)


def render(evaluation: Evaluation, collector: Collector) -> str:
    overall, columns = evaluation.overall, collector.columns()
    lines = charts.styles(overall, collector.lead)
    measured = [name for name in overall.signals if name in columns.signals]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": cell, "svg": _svg_url, "thumbnail": _thumbnail}
    template = files("guardrail.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        evaluation=evaluation,
        overall=overall,
        collector=collector,
        tables=list(tables(evaluation)),
        other_thresholds=list(thresholds(overall))[1:],
        banded=next(iter(lines), None),
        risk_coverage=charts.risk_coverage(overall, lines) if lines else None,
        roc=charts.roc(columns, lines) if lines else None,
        distributions={name: charts.distribution(columns, name) for name in measured},
    )


def _svg_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _thumbnail(image: str) -> str | None:
    """A small copy of a row's image, unless it is remote or has gone."""
    try:
        picture = images.decode(images.to_url(image, Limits().image_bytes))
    except InputError:
        return None
    picture.thumbnail(_THUMBNAIL)
    picture.save(jpeg := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
