"""Hold checks to a policy's budget."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from guardrail.inquiry import BudgetSpent
from guardrail.policy.settings import Budget, Cap

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}
_LOCK = threading.Lock()  # not a ledger's own, so that a guard can be copied and pickled


@dataclass
class _Tally:
    """What was spent in the current period."""

    period: int = 0
    calls: int = 0
    tokens: int = 0


class Ledger:
    """What a guard has spent in each period. Any number of threads may share it."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)

    def continue_from(self, earlier: "Ledger") -> None:
        """Share the count of the ledger that this one replaces, which may still be in use."""
        self._tallies = earlier._tallies

    def allowance(self) -> "_Allowance | None":
        """Return the allowance for one request, or None if the budget has no caps."""
        with _LOCK:
            caps = [
                (span, cap, self._tallies[span] if span in _SECONDS else _Tally())
                for span, cap in self._budget
                if cap
            ]
        return _Allowance(caps) if caps else None


@dataclass(frozen=True)
class _Allowance:
    caps: Sequence[tuple[str, Cap, _Tally]]

    def take(self, calls: int, tokens: int) -> None:
        with _LOCK:
            self._add(0, 0)  # begins any new period
            for span, cap, spent in self.caps:
                totals = {"calls": spent.calls + calls, "tokens": spent.tokens + tokens}
                for unit, most in cap:
                    if most is not None and totals[unit] > most:
                        message = f"the budget of {most:,} checking {unit} per {span} is spent"
                        raise BudgetSpent(message)
            self._add(calls, tokens)

    def correct(self, calls: int, tokens: int) -> None:
        with _LOCK:
            self._add(calls, tokens)

    def _add(self, calls: int, tokens: int) -> None:
        for span, _, spent in self.caps:
            period = int(time.time() // _SECONDS[span]) if span in _SECONDS else 0
            if period != spent.period:
                spent.period, spent.calls, spent.tokens = period, 0, 0
            spent.calls += calls
            spent.tokens = max(0, spent.tokens + tokens)  # the estimate may be the last period's
