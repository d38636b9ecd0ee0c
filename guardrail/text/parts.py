"""A part of a text: a sentence, list item, table row, code block or JSON field."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property

from guardrail.text.fields import Field
from guardrail.text.language import Language
from guardrail.text.markdown import Block
from guardrail.text.terms import Term, terms


class Role(StrEnum):
    """What a part does, as far as its form shows. A checker reads every part, whatever its role."""

    STATEMENT = auto()
    WORKING = auto()
    """A step towards the final answer of a worked one."""
    FRAME = auto()
    """A heading, a lead-in to a list, or a table's header."""
    NO_CLAIM = auto()
    """A listed greeting or a plain refusal; or any part in which a judge found no claim."""


@dataclass(frozen=True, eq=False)
class Part:
    start: int
    end: int
    """Its [start, end) offsets, in characters."""
    label: str
    """Such as "sentence 2", "row 1", "code 1", or a field's path."""
    text: str
    """What it says: no emphasis or citation marks, a row with its column names, a field's value."""
    language: Language
    block: Block | None = None
    """The block that it is in, or none in JSON that stands by itself."""
    field: Field | None = None
    role: Role = Role.STATEMENT
    first_term: int = 0
    """In a calculation that is reduced to its result, the place of that among the text's terms."""

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """Found on first use: they take most of a reading's time, and a judge needs none."""
        return tuple(terms(self.text, self.language)[self.first_term :])

    def written_in(self, text: str) -> str:
        """Its words as they stand in the text that it is a part of; for a field, its value."""
        return self.text if self.field else text[self.start : self.end]

    @property
    def is_code(self) -> bool:
        return self.field is None and self.block is not None and self.block.kind == "code"
