"""How a row's draft came about, which decides what the row can certify."""

from pydantic import BaseModel, JsonValue

from guardrail.policy.drafting import Settings


class Origin(BaseModel, frozen=True):
    settings: Settings | None = None
    """Those that the draft was made under, if they are known."""
    policy: str | None = None
    """The name of the policy that served it, if it is from the audit log. So is all below."""
    params: dict[str, JsonValue] = {}
    """The caller's own, tools and the format of the answer among them."""
    spot_check: bool = False
    """It was drawn at random. Then its label is a reviewer's, or it waits for one."""
    all_probes: bool = True
    """False if the policy could leave probes out, whether or not it did."""
    paraphraser: str | None = None
