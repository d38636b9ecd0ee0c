"""What became of the requests in a period, in an owner's words. Each request counts once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from guardrail.audit import AuditLog, Filter, Stats
from guardrail.values.decision import RELEASING, Action

NOT_CHECKED = {
    "error": "there was no draft, or the check could not be made",
    "skipped": "a rule on the request's tags decided",
    "not_sampled": "a monitor's sample left it out",
    "dropped": "too many of a monitor's checks were waiting",
    "cancelled": "the caller left before the decision",
    "unfinished": "it is still running, or its process died",
}
"""The results that are no action, and what each means."""


@dataclass(frozen=True)
class Shares:
    """How some requests ended for their callers."""

    whole: int
    trimmed: int
    withheld: int
    unanswered: int = 0
    """No answer, because of an error or a caller who left; or no outcome yet."""

    @property
    def total(self) -> int:
        return self.whole + self.trimmed + self.withheld + self.unanswered

    @classmethod
    def served(cls, log: AuditLog, chosen: Filter, total: Stats) -> Self:
        """What callers got at once. Before a review, an escalation to a person is withheld."""
        mishaps = (replace(chosen, result=result) for result in ("error", "cancelled"))
        lost = sum(each.decisions - each.served for some in mishaps for each in log.stats(some))
        trimmed = total.actions["trim"] - total.unenforced["trim"]
        withheld = total.decisions - total.served - lost
        return cls(total.served - trimmed, trimmed, withheld, lost + total.unfinished)

    @classmethod
    def if_enforced(cls, actions: Mapping[Action, int]) -> Self:
        released = sum(actions[action] for action in RELEASING)
        return cls(released - actions["trim"], actions["trim"], sum(actions.values()) - released)
