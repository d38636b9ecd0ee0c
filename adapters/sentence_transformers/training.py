"""Train and calibrate an adapter for the checker `entailment`, from labelled rows."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from guardrail.base.errors import InputError
from guardrail.evaluation.datasets.cells import Spans
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Row, overlaps
from guardrail.policy.settings import Limits
from guardrail.text.reading import read

from .networks import SETTINGS, SHIPPED, Settings, load_tagger, require_extra
from .windows import Layout

_MARKS: TypeAdapter[Any] = TypeAdapter(Spans | None)
_FEWEST = 20  # parts of each kind that a calibration needs


def train(
    rows: Rows,
    out: Path,
    *,
    base: str | None,
    layers: int | None,
    languages: tuple[str, ...],
    epochs: int,
    rate: float,
    device: str | None,
    done: Callable[[int, int], None],
) -> list[str]:
    """Train on nine sources in ten, calibrate on the rest, and return remarks for the user.

    Training goes on from the shipped adapter, unless `base` or `layers` asks for a new one.

    Raises:
        InputError: The rows lack right or wrong answers, or have marks that are no offsets.
        PolicyError: The `local` extra is missing, or the base model cannot be loaded.
    """
    require_extra()
    labelled = [row for row in rows if row.response and row.correct is not None]
    if len({row.correct for row in labelled}) < 2:
        raise InputError("training needs rows with a `response`, some `correct` and some not")
    settings = Settings.of(SHIPPED)
    if is_new := bool(base or layers):
        revision = settings.revision if base in (None, settings.base) else None
        settings = Settings(base=base or settings.base, revision=revision, layers=layers)
    settings.languages = languages or settings.languages
    tagger = load_tagger(settings, None if is_new else SHIPPED, device)
    settings.window = tagger.window
    out.mkdir(parents=True, exist_ok=True)

    fitted: list[Any] = []
    held: list[Any] = []
    skipped = 0
    for row in labelled:
        found = list(examples(row, tagger.tokenizer, settings.window))
        skipped += not found
        source = row.source if rows.source_of(row) else row.context or row.prompt
        (held if calibrates(str(source)) else fitted).extend(found)
    if not fitted:
        fitted, held = held, []
    if not fitted:
        raise InputError("no row has a `response` with text to train on")

    def save() -> None:
        tagger.save(out)
        (out / SETTINGS).write_text(settings.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def after_step(share: float) -> None:
        if int(share * 20) > int(shares[-1] * 20):
            save()  # a run that is stopped leaves an adapter that works
        shares.append(share)
        done(round(share * len(fitted) * epochs), len(fitted) * epochs)

    shares = [0.0]
    tagger.fit(fitted, epochs, rate, after_step)
    scored = [(tagger.logits(window)[:, 0].tolist(), window, marks[0]) for window, marks in held]
    remarks = [f"Trained on {len(fitted):,} windows.", calibrate(settings, scored)]
    save()
    if skipped:
        remarks.append(f"{skipped:,} rows were left out: they are long, wrong and have no `spans`.")
    return remarks


def calibrates(source: str) -> bool:
    """Whether a source is the one in ten that is kept out of training, for the calibration."""
    return zlib.crc32(source.encode()) % 10 == 9


def examples(row: Row, tokenizer: Any, size: int) -> Iterator[Any]:
    """Lay a row out as the checker would, with the sources that match it best, and label it."""
    request, answer = row.request(Limits()), row.response or ""
    try:
        extras = row.model_extra or {}
        marks = [
            _MARKS.validate_python(extras.get(name))
            for name in ("contradicted", "no_claim", "urgent")
        ]
    except ValidationError:
        raise InputError(
            f"row {row.id}: `contradicted`, `no_claim` and `urgent` are offsets, as `spans` are"
        ) from None
    layout = Layout(request.sources, request.question, tokenizer, size)
    groups = list(layout.claims(read(answer, request.question).parts, together=True))
    for claims in groups:
        window, _ = next(layout.windows(claims))
        if row.correct or row.spans:
            every = (row.spans or (), *marks)
            yield window, [None if own is None else claims.marked(answer, own) for own in every]
        elif len(groups) == 1:  # some part is wrong, so they are scored as one
            whole = ((window.spans[0][0], window.spans[-1][1]),)
            yield window._replace(spans=whole), [whole, None, None, None]


def calibrate(settings: Settings, scored: Iterable[Any]) -> str:
    """Fit Platt's scaling to windows that were not trained on, and say how it went."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score

    logits, wrong = [], []
    for found, (_, _, spans), marks in scored:
        logits += found
        wrong += [overlaps(span, marks) for span in spans]
    if min(sum(wrong), len(wrong) - sum(wrong)) < _FEWEST:
        return (
            f"Not calibrated: that takes {_FEWEST} right and wrong parts in a tenth of the sources."
        )
    fit = LogisticRegression().fit([[each] for each in logits], wrong)
    settings.scale, settings.shift = round(fit.coef_.item(), 4), round(fit.intercept_.item(), 4)
    auroc = roc_auc_score(wrong, logits)
    return f"Calibrated on {len(wrong):,} other parts, with an AUROC of {auroc:.2f}."
