"""Tell the parts that state something from those that greet, refuse, ask or introduce."""

import re
from collections.abc import Sequence
from dataclasses import replace

from guardrail.text.declining import declines
from guardrail.text.language import Language
from guardrail.text.parts import Part, Role
from guardrail.text.terms import CONTENT, Kind

_PLEASANTRY = re.compile(
    r"\W*(?:(?:sure|certainly|of course|(?:great|good) question)\W*$"
    r"|(?:i )?hope (?:this|that) helps|(?:please )?let me know|feel free to|is there anything)",
    re.I,
)


def with_roles(parts: Sequence[Part], question: str, language: Language) -> list[Part]:
    """Give each part its role."""
    roles = [_role(part) for part in parts]
    if Role.STATEMENT not in roles:  # then a heading is the answer
        roles = [Role.STATEMENT if role is Role.FRAME else role for role in roles]
    return [replace(part, role=role) for part, role in zip(parts, roles, strict=True)]


def _role(part: Part) -> Role:
    if part.field or part.is_code:
        return Role.STATEMENT
    if part.block and part.block.kind in ("heading", "header"):
        return Role.FRAME
    if declines(part.text) == 1:
        return Role.REFUSAL
    if _PLEASANTRY.match(part.text) or part.text.endswith("?"):
        return Role.COURTESY
    content = [term for term in part.terms if term.kind in CONTENT]
    is_lead_in = part.text.endswith(":") and all(term.kind is not Kind.NUMBER for term in content)
    return Role.FRAME if is_lead_in else Role.STATEMENT
