"""Long answers tell of several things, and so may only seem to contradict each other."""

import pytest

from guardrail import Answer, Guard, Policy
from guardrail.testing import ScriptedModel

OPENING = (
    "This is a common question, and the short version fits in a few plain sentences. The details"
    " depend on the circumstances, but the main points stay the same wherever you look them up,"
    " and every good textbook, manual or encyclopedia lists them in much the same order.\n\n"
)

# What a draft says, what probes may say beside it, and what would contradict it.
CASES = {
    "two subjects": (
        "IMAP keeps mail on the server. POP is older, and it does not keep mail on the server.",
        "IMAP keeps mail on the server, unlike the protocol of the early days, known as POP.",
        "IMAP is newer. POP is older, and it does keep mail on the server.",
    ),
    "one half of a contrast": (
        "In spring the river carries more water. Late in a dry year it carries less water.",
        "After the snow melts upstream, the river carries more water.",
        "In spring the river carries less water.",
    ),
    "a rule both ways round": (
        "A shorter string gives a higher note.",
        "A longer string gives a lower note.",
        "A shorter string gives a lower note.",
    ),
    "not only": (
        "Sleep is not only rest for the body.",
        "Sleep is rest for the body.",
        "Sleep is not rest for the body.",
    ),
    "periods that are no opposites": (
        "In the winter months, bears sleep. The fee is paid monthly by card.",
        "Bears sleep through the short winter days. The fee is paid monthly by card.",
        "In the winter months, bears sleep. The fee is paid weekly by card.",
    ),
    "examples from one list": (
        "Some pigments absorb warm light (like red and yellow). The fault lamp is red.",
        "Pigments in leaves absorb the warm colours, like red or orange. The fault lamp is red.",
        "Some pigments absorb warm light (like red and yellow). The fault lamp is green.",
    ),
    "another day of the same story": (
        "The ship left Cork for Boston, on May 3, 1915.",
        "A storm tore off its mast, on May 9, 1915.",
        "The ship left Cork for Boston, on May 9, 1915.",
    ),
    "a day within a range": (
        "The festival took place on June 14.",
        "The festival took place from June 12 to June 16.",
        "The festival took place from June 2 to June 6.",
    ),
    "a measure within a range": (
        "Simmer the lentils for 25 minutes.",
        "Simmer the lentils for between 20 and 30 minutes.",
        "Simmer the lentils for 40-50 minutes.",
    ),
    "a range with one end moved": (
        "Delivery takes 3-5 days.",
        "Delivery takes 4 days.",
        "Delivery takes 3-7 days.",
    ),
    "a rough time": (
        "The fire broke out at about 3:15 am.",
        "The fire broke out at 3:20 am.",
        "The fire broke out at 4:20 am.",
    ),
    "counts of other things": (
        "A violin is made with four strings.",
        "A violin is made with two holes.",
        "A violin is made with six strings.",
    ),
    "a figure that the draft gives too": (
        "The hall had seats for 900 guests but that night held only 640 people.",
        "The hall had 640 guests.",
        "The hall had seats for 700 guests but that night held only 640 people.",
    ),
    "two figures that both give": (
        "The first jump covered a distance of 40 metres. A later try reached 90 metres.",
        "Her rival then tried and covered a distance of 90 metres in the rain. She had set a mark"
        " of 40 metres.",
        "The first jump covered a distance of 90 metres. A later try reached 40 metres.",
    ),
    "a whole and its part": (
        "Ada Holt was a British painter of ships.",
        "Ada Holt was an English painter of ships.",
        "Ada Holt was a Chilean painter of ships.",
    ),
    "names after the same word": (
        "The gift marked an alliance in the American Revolution, a century before.",
        "A newspaper owned by the American Pulitzer raised money for its base.",
        "The gift marked an alliance in the American Depression, a century before.",
    ),
    "before and after one event": (
        "He spent many years in a prison on an island before his release in 1990.",
        "After his release in 1990, he led talks with the government.",
        "He spent many years in a prison on an island after his release in 1990.",
    ),
    "an ordinal that measures nothing": (
        "The first flight lasted 12 seconds.",
        "On the first flight day, it was windy.",
        "The first flight lasted 40 seconds.",
    ),
    "a unit that is a thing": (
        "Pour the milk into a cup. Stir in a cup of oats.",
        "Pour 50 ml of the milk. Stir in a cup of oats.",
        "Pour the milk into a cup. Stir in 3 cups of oats.",
    ),
    "a made-up example": (
        "The fee is 2%. Suppose you send $100. The bank then keeps $2.",
        "The fee is 2%. For example, let's say you send $500. The bank then keeps $10.",
        "The fee is 4%. Suppose you send $100. The bank then keeps $4.",
    ),
}


def ask(draft, *others, question="Can you explain it?"):
    guard = Guard("openai", model=ScriptedModel(draft, others))
    return guard, guard.ask(question)


def stances(draft, *others):
    guard, decision = ask(OPENING + draft, *(OPENING + other for other in others))
    parts = guard.audit.get(decision.id).parts
    return decision.action, {quote.stance for part in parts for quote in part.quotes}


@pytest.mark.parametrize(("draft", "beside", "against"), CASES.values(), ids=CASES)
def test_only_what_cannot_also_be_true_contradicts(draft, beside, against):
    action, found = stances(draft, beside)
    assert action == "allow" and "contradicted" not in found
    action, found = stances(draft, against)
    assert action == "abstain" and "contradicted" in found


@pytest.mark.parametrize(("theirs", "action"), [(412, "allow"), ("some", "abstain")])
def test_years_of_other_events_count_only_if_no_figure_is_shared(theirs, action):
    draft = "The abbey has 412 windows. Monks founded it in 1132."
    events = ("A flood came in 1540.", "Its roof burned in 1702.", "Tours began in 1988.")
    assert stances(draft, *(f"The abbey has {theirs} windows. {e}" for e in events))[0] == action


def test_an_explanation_is_not_judged_by_the_code_that_illustrates_it():
    prose = "A set holds each value once. It has no order. Looking a value up is quick.\n\n"
    draft = prose + "```python\nseen = {1, 2}\nseen.add(2)\nprint(len(seen))\n```"
    other = (
        prose + "```python\nfor name in set(names):\n    if name not in known:\n        ...\n```"
    )
    assert ask(draft, other)[1].action == "allow"


@pytest.mark.parametrize("opening", ["", OPENING], ids=["brief", "long"])
def test_no_answer_is_contradicted_by_its_own_copy(opening):
    for draft, *_ in [*CASES.values(), ["Cats are allowed. Big cats are not allowed."]]:
        assert ask(opening + draft)[1].signals["disagreement"] == 0


def test_a_negation_that_one_probe_alone_has_counts_little():
    same, other = "The walls are painted every year.", "The walls are not painted every year."
    model = ScriptedModel(OPENING + same, [OPENING + other, *[OPENING + same] * 4])
    guard = Guard(Policy.load("openai").replace(early_stopping=False), model=model)
    assert guard.ask("Can you explain it?").signals["disagreement"] == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(("theirs", "action"), [("60 km/h", "allow"), ("90 km/h", "abstain")])
def test_a_calculation_over_several_lines_is_judged_by_its_result(theirs, action):
    draft = "Speed = distance / time\n= 90000 m / 1.5 hours\n= 60000 m/hour\n= 60 km/h"
    other = f"We divide.\n\nSpeed = 90 km / 1.5 hours\n= {theirs}"
    _, decision = ask(draft, other, question="A bus goes 90 km in 1.5 hours. How fast is it?")
    assert (decision.action, decision.signals["checkable"]) == (action, 1)


SUM = "Pens cost $4 and are $1 off. What do 6 cost?"
STEP = "One pen costs $4 - $1 = $3.\n\n"
WORKED = STEP + "Six cost 6 * $3 = $18.\n\nSo they cost $18."


@pytest.mark.parametrize(
    ("cut", "action", "disagrees"),
    [
        (STEP + "Next we work out the", "allow", False),
        (STEP + "Six cost 6 * $3 = $1", "allow", False),
        (STEP + "Six cost 6 * $3 = $18. To check this, we", "allow", False),
        (STEP + "The final answer is $24. To check this, we", "warn", True),
    ],
)
def test_the_last_step_of_a_probe_that_was_cut_off_is_not_its_result(cut, action, disagrees):
    guard, decision = ask(WORKED, WORKED, Answer(cut, "length"), question=SUM)
    assert (decision.action, decision.signals["disagreement"] > 0.1) == (action, disagrees)
    assert cut in [probe.answer for probe in guard.audit.get(decision.id).probes]


def test_the_check_fails_and_says_why_if_most_probes_stop_short_of_a_result():
    cut = Answer(STEP + "Next we work out the", "length")
    _, decision = ask(WORKED, cut, cut, WORKED, question=SUM)
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "max_tokens cut it off" in decision.error


@pytest.mark.parametrize(("reason", "action"), [("length", "allow"), ("stop", "abstain")])
def test_a_figure_that_was_cut_in_half_contradicts_nothing(reason, action):
    told = "The tower is made of iron and stands beside the river. It cost "
    assert ask(told + "$7300.", Answer(told + "$73", reason))[1].action == action
