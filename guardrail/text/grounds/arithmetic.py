"""Whether a figure follows from others in one step, as $36 does from 3 seats at $12."""

from collections.abc import Iterator, Sequence

from guardrail.text import values
from guardrail.text.values import Value

_COUNTABLE = (values.BARE, values.MONEY, values.RATIO)
_CENT = 0.005


def follows(result: Value, stated: Sequence[Value], known: Sequence[Value]) -> bool:
    """One operand must have been stated for the purpose. Any figure follows from enough others."""
    if not _is_an_amount(result):
        return False
    return any(
        abs(outcome - abs(result.number)) <= max(_CENT, result.slack * abs(result.number))
        for a in stated
        for b in (*stated, *(each for each in known if each not in stated))
        if a is not b
        for outcome in (*_outcomes(a, b, result), *_outcomes(b, a, result))
    )


def _is_an_amount(value: Value) -> bool:
    return value.dimension in _COUNTABLE or value.dimension.startswith("[")


def _outcomes(a: Value, b: Value, result: Value) -> Iterator[float]:
    """What `a` can become that is of the result's kind."""
    if a.dimension == b.dimension == values.YEAR and result.unit in ("", "year"):
        yield a.number - b.number
    if not (_is_an_amount(a) and _is_an_amount(b)):
        return
    if result.dimension == values.RATIO and a.dimension == b.dimension and b.size:
        yield from (100 * a.size / b.size, 100 * abs(a.size - b.size) / b.size)
    if a.dimension != values.BARE and (a.dimension, a.unit) != (result.dimension, result.unit):
        return
    if a.dimension == b.dimension:
        yield from (a.number + b.number, a.number - b.number)
    if b.dimension == values.RATIO:
        yield from (a.number * share for share in (b.size, 1 - b.size, 1 + b.size))
    elif b.number and (b.dimension == values.BARE or b.dimension != a.dimension):
        yield from (a.number * b.number, a.number / b.number)
