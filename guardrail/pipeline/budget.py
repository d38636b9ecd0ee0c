"""Hold checks to a policy's budget."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from guardrail.inquiry import BudgetSpent
from guardrail.policy.settings import Budget, Cap

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}
_LOCK = threading.Lock()  # not a ledger's own, so that a guard can be copied and pickled


@dataclass
class _Tally:
    """What was spent under one cap, in the current period."""

    span: str
    cap: Cap
    period: int = 0
    calls: int = 0
    tokens: int = 0

    def renew(self) -> None:
        period = int(time.time() // _SECONDS[self.span]) if self.span in _SECONDS else 0
        if period != self.period:
            self.period, self.calls, self.tokens = period, 0, 0

    def check(self, calls: int, tokens: int) -> None:
        for unit, total, most in (
            ("calls", self.calls + calls, self.cap.calls),
            ("tokens", self.tokens + tokens, self.cap.tokens),
        ):
            if most is not None and total > most:
                raise BudgetSpent(
                    f"the budget of {most:,} checking {unit} per {self.span} is spent"
                )

    def add(self, calls: int, tokens: int) -> None:
        self.calls += calls
        self.tokens = max(0, self.tokens + tokens)  # the estimate may be the last period's


class Ledger:
    """What a guard has spent in each period. Any number of threads may share it."""

    def __init__(self, budget: Budget) -> None:
        self._per_request = budget.request
        self._periods = [_Tally(span, cap) for span, cap in budget if cap and span in _SECONDS]

    def allowance(self) -> "_Allowance | None":
        """Return the allowance for one request, or None if the budget has no caps."""
        own = [_Tally("request", self._per_request)] if self._per_request else []
        tallies = own + self._periods
        return _Allowance(tallies) if tallies else None


@dataclass(frozen=True)
class _Allowance:
    tallies: Sequence[_Tally]

    def take(self, calls: int, tokens: int) -> None:
        with _LOCK:
            for tally in self.tallies:
                tally.renew()
                tally.check(calls, tokens)
            for tally in self.tallies:
                tally.add(calls, tokens)

    def correct(self, calls: int, tokens: int) -> None:
        with _LOCK:
            for tally in self.tallies:
                tally.renew()
                tally.add(calls, tokens)
