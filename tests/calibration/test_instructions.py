"""The note on the system prompt appears when the instructions change, and only then."""

import random

import pytest

from guardrail.policy.instructions import follows, templates
from guardrail.values.request import Request

RULES = "You answer for Acme. Be brief.\nUse only these passages."
LAYOUTS = [
    "{rules}\n\nContext:\n{passages}",
    "{rules} Context: {passages}",
    "{passages}\n\n{rules}",
    "{rules}\n<context>{passages}</context>\nNever guess.",
    "Today is {day}. {rules}\nCustomer: {customer}\n\n{sourced}\n\nNever guess.",
]
CHANGES = [
    RULES.replace("brief", "thorough"),
    RULES.replace(" Be brief.", ""),
    RULES.replace("Acme.", "Acme. Answer in French."),
    "",
]


def request(layout, seed, rules=RULES, *, named=False, documents=10_000, day="2026-03-01"):
    draw = random.Random(seed)
    chosen = draw.sample(range(documents), 3)
    passages = [f"Plan {n} costs {n + 7} euros. Plan {n} renews monthly." for n in chosen]
    system = layout.format(
        rules=rules,
        passages="\n\n".join(passages),
        sourced="\n".join(f"Source: {text}" for text in passages[: draw.randint(1, 3)]),
        customer=draw.choice(["Ann", "Bo", "Cy"]),
        day=day,
    )
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "How much?"}]
    return Request(tuple(messages), context=tuple(passages) if named else None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("named_then", [False, True])
@pytest.mark.parametrize("named_now", [False, True])
@pytest.mark.parametrize("documents", [6, 10_000])
def test_other_passages_fit_and_other_instructions_do_not(layout, named_then, named_now, documents):
    made = templates(request(layout, n, named=named_then, documents=documents) for n in range(30))
    for seed in range(100, 110):
        assert follows(request(layout, seed, named=named_now, day="2026-04-09"), made)
    for rules in CHANGES:
        assert not follows(request(layout, 100, rules, named=named_now), made)


def test_with_a_named_context_an_instruction_beside_the_passages_is_seen():
    made = templates(request(LAYOUTS[0], n, named=True) for n in range(10))
    assert not follows(request(LAYOUTS[0] + "\nAnswer in French.", 50, named=True), made)


def test_a_fixed_prompt_takes_no_addition_but_may_be_laid_out_anew():
    made = templates([request("{rules}", 0)] * 20)
    assert follows(request("  {rules}\n", 0, RULES.replace("\n", "\r\n\r\n")), made)
    assert not follows(request("{rules} Answer in French.", 0), made)


def test_two_applications_each_keep_their_template():
    other = "Speak as a pirate.\n{passages}"
    made = templates(request(layout, n) for layout in (LAYOUTS[0], other) for n in range(10))
    assert follows(request(other, 50), made) and follows(request(LAYOUTS[0], 50), made)
    assert not follows(request("Speak as a judge.\n{passages}", 50), made)


def test_passages_alone_are_no_instructions():
    made = templates(request("{passages}", n) for n in range(20))
    assert follows(request("{passages}", 50), made)
