"""Hold checks to a policy's budget."""

import threading
import time
from collections import Counter
from functools import partial

from guardrail.inquiry import Allowance, BudgetSpent
from guardrail.policy.settings import Budget

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}
_LOCK = threading.Lock()  # not a ledger's own, so that a guard can be copied and pickled


class Ledger:
    """What a guard has spent in each period. Any number of threads may share it."""

    def __init__(self, budget: Budget) -> None:
        self._caps = {span: cap for span, cap in budget if cap}
        self._periods: dict[str, tuple[int, Counter[str]]] = {}
        """The number of the current minute, hour or day, and what was spent in it."""

    def continue_from(self, earlier: "Ledger") -> None:
        """Share the count of the ledger that this one replaces, which may still be in use."""
        self._periods = earlier._periods

    def allowance(self) -> Allowance | None:
        """Return the allowance for one request, or None if the budget has no caps."""
        return partial(self._spend, Counter()) if self._caps else None

    def _spend(self, by_request: Counter[str], calls: int, tokens: int, may_refuse: bool) -> None:
        amounts = Counter(calls=calls, tokens=tokens)
        with _LOCK:
            spent = {span: self._spent_in(span, by_request) for span in self._caps}
            for span, cap in self._caps.items():
                for unit, most in cap:
                    if may_refuse and most is not None and spent[span][unit] + amounts[unit] > most:
                        message = f"the budget of {most:,} checking {unit} per {span} is spent"
                        raise BudgetSpent(message)
            for tally in spent.values():
                tally += amounts  # stops at 0, where the last period's estimate is corrected

    def _spent_in(self, span: str, by_request: Counter[str]) -> Counter[str]:
        if span not in _SECONDS:
            return by_request
        period = int(time.time() // _SECONDS[span])
        if span not in self._periods or self._periods[span][0] != period:
            self._periods[span] = period, Counter()
        return self._periods[span][1]
