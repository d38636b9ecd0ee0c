"""How a row's draft came about, which decides whether it is scored as it is, and can certify."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, JsonValue

from guardrail.policy.drafting import Settings
from guardrail.values.answer import Usage


class Origin(BaseModel, frozen=True):
    settings: Settings | None = None
    """Those that the draft was made under, if they are known."""
    paraphraser: str | None = None
    """Its name, if the policy had one of its own."""
    paraphrase_usage: Usage = Usage()
    policy: str | None = None
    """The name of the policy that served it, if it is from the audit log. So is all below."""
    revision: str | None = None
    params: dict[str, JsonValue] = {}
    """The caller's own, tools and the format of the answer among them."""
    all_probes: bool = True
    """False if the policy could leave probes out, whether or not it did."""
    spot_check: Literal["labelled", "waiting"] | None = None
    """It was drawn at random, and has a reviewer's label or not."""
    flaw: str | None = None
    """Why it cannot certify."""


def probes_in_full(policy: Mapping[str, Any]) -> bool:
    """Whether a policy, as its document has it, sends every probe whatever the first ones show.

    Under any other, even a full set is no fair sample: it is full because of what it showed.
    """
    can_stop = policy.get("calibration") and policy.get("early_stopping", True)
    return not (can_stop or policy.get("measure") == "as_needed")


def paraphraser_of(policy: Mapping[str, Any]) -> str | None:
    name: str | None = policy.get("paraphraser", {}).get("name")
    return name
