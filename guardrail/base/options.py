"""The base class of a policy's settings, which are frozen and strict, and its number types."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from guardrail.base.errors import unknown


class Problem(ValueError):
    """A validation error in a policy, with its path relative to the section being validated."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_default=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for key in data:
                if key in ("api_key", "secret", "password"):
                    raise Problem("keys come from the environment only; name the variable", key)
                if key not in cls.model_fields:
                    raise Problem(unknown("key", key, cls.model_fields), key)
        return data


def number(value: object) -> float:
    """Read a finite number, quoted or not. pydantic alone would take `true` and `.nan`."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d+,\d+\s*", value):
        raise Problem(f'"{value}" has a comma. Write decimals with a point, and no separators.')
    try:
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            raise ValueError
        result = float(value)
    except (ValueError, OverflowError):
        raise Problem(f"expected a number, not {value!r}") from None
    if not math.isfinite(result):
        raise Problem(f"expected a finite number, not {value}")
    return result


def one_of(kind: str, literal: Any) -> BeforeValidator:
    """Accept a `Literal`'s values in any letter case, and suggest the nearest otherwise."""

    def choose(value: object) -> str:
        name = str(value).strip().lower()
        if name not in get_args(literal):
            raise Problem(unknown(kind, "" if value is None else value, get_args(literal)))
        return name

    return BeforeValidator(choose)


_NUMERIC = BeforeValidator(number)
Number = Annotated[float, _NUMERIC]
Whole = Annotated[int, _NUMERIC]
