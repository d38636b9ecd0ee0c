"""Does a monitor foretell what enforcing the same traffic withholds and costs?

    python -m benchmarks forecast [--requests 1000]

A scripted shop answers rightly, partly wrongly or wrongly, and its judge answers as `words` would.
Each scenario runs once under `mode: monitor` and once enforced. The sample is drawn anew in every
run, so a difference is also given in standard errors of that draw.
"""

import argparse
import asyncio
import logging
import math
import random
from contextlib import suppress
from statistics import pstdev

from guardrail import Answer, Guard, ModelError, Usage
from guardrail.testing import ScriptedModel

PRICE, HISTORY = "The Pro plan costs $12 per month.", "It keeps 30 days of history."
MISQUOTED = "It keeps 75 days of history."
DRAFTS = {
    "right": f"{PRICE} {HISTORY}",
    "misquoted": f"{PRICE} {MISQUOTED}",
    "wrong": "Zebras get 75 free llamas.",
    "unjudged": PRICE,
}
SOUND = ["right"] * 6 + ["misquoted"] * 2 + ["wrong"] * 2
FAILING = [*SOUND, "unjudged", "down", "down", "down"]
PRICES = {"small": {"input": 1, "output": 4}, "large": {"input": 10, "output": 40}}
REVISE = {"when": {"unsupported": {"above": 0.5}}, "action": "revise"}
REFUSE = {"when": {"tags": {"topic": "legal"}}, "action": "refuse"}
ESCALATE = REVISE | {"action": "escalate", "to": {"provider": "openai", "name": "large"}}
SCENARIOS = {
    "sampling": ([REVISE], SOUND, 0.2),
    "a rule on tags": ([REFUSE, REVISE], SOUND, 1),
    "failures": ([REVISE], FAILING, 1),
    "those three together": ([REFUSE, REVISE], FAILING, 0.2),
    "escalation": ([ESCALATE], SOUND, 1),
}


class Shop(ScriptedModel):
    """Gives the draft that the question names, and counts four characters as a token."""

    def __init__(self, name):
        super().__init__("", name=name, replacements={MISQUOTED: HISTORY})

    async def generate(self, request):
        sent, is_judging = str(request.messages), request.purpose == "aside"
        kind = next((kind for kind in DRAFTS if f"Case {kind}?" in sent), None)
        if kind is None or (kind == "unjudged" and is_judging):
            raise ModelError("it is down")
        text = (await super().generate(request)).text if is_judging else DRAFTS[kind]
        return Answer(text, usage=Usage(len(sent) // 4, len(text) // 4))


async def serve(traffic, rules, **settings):
    policy = {"detectors": {"grounding": {}}, "rules": rules, "prices": PRICES, **settings}
    stronger = Shop("large") if ESCALATE in rules else None
    guard = Guard(policy, model=Shop("small"), escalate_to=stronger, audit="sqlite://")
    for kind, topic in traffic:
        with suppress(ModelError):
            await guard.aask(f"Case {kind}?", context=DRAFTS["right"], tags={"topic": topic})
        await guard.aflush()
    return guard.audit


def compared(foretold, found, error, spec):
    """`error` is the standard error, which is 0 where nothing was left to chance."""
    apart = f" ({abs(foretold - found) / error:.1f} standard errors)" if error else ""
    return f"{foretold:{spec}} foretold, {found:{spec}} enforced{apart}"


async def measure(rules, kinds, sample, requests):
    draw = random.Random(0).choice
    traffic = [(draw(kinds), draw(["legal", "plans", "plans"])) for _ in range(requests)]
    monitored = await serve(traffic, rules, mode="monitor", sample=sample)
    log = await serve(traffic, rules)
    forecast, enforced = monitored.stats()[0].if_enforced, log.stats()[0]

    # A mean over the drafts is estimated from a sample of them, drawn without replacement.
    checks = [each.decision.cost.checks for each in log.entries() if each.draft is not None]
    drafts = len(checks)
    spread = math.sqrt(forecast.estimated / (drafts - forecast.estimated) * drafts) / requests
    for effect, count in enforced.effects.items():
        if (foretold := forecast.shares[effect]) or count:
            share = 0 if effect == "no_draft" else count / drafts
            error = spread * math.sqrt(share * (1 - share))
            print(f"  {effect}: {compared(foretold, count / requests, error, '.1%')}")
    costs = (1000 * each.cost.total / requests for each in (forecast, enforced))
    print(f"  cost of 1,000: {compared(*costs, 1000 * spread * pstdev(checks), '.3f')}")
    for sentence in forecast.left_out:
        print(f"  {sentence}")


async def report(requests):
    for name, scenario in SCENARIOS.items():
        print(name, flush=True)
        await measure(*scenario, requests)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    logging.getLogger("guardrail").setLevel(logging.ERROR)
    asyncio.run(report(parser.parse_args().requests))


if __name__ == "__main__":
    main()
