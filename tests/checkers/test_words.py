"""What `words` can tell by exact values and new words. Meaning is in test_judged_cases.py."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Guard, Request
from guardrail.calibration.fitting import fit_weights
from guardrail.checkers import index
from guardrail.checkers.weights import Example, Weights, shipped
from guardrail.checkers.words import FEATURES, example_of
from guardrail.testing import ScriptedModel
from guardrail.text import reading
from tests.policies import policy

WARRANTY = "The warranty lasts 2 years. Water damage and drops are not covered."
ORDER = '{"order_id": "48213", "status": "in_transit", "carrier": "UPS", "eta": "2026-12-29"}'
CLINIC = "Hours: Mon–Fri 8am–5pm, Sat 9am–1pm.\nPhone: (415) 555-0132."
CSV = "month,signups,churn\nJanuary,1200,3.1%\nFebruary,1350,2.8%\n"

# The context, the question, a supported answer and an unsupported one.
SOURCES = [
    (WARRANTY, "How long is it?", "It lasts 24 months.", "It lasts 2 months."),
    (
        "Delivery takes 3 days and costs 5 euros.",
        "What does delivery cost?",
        "Delivery takes 3 days and costs 5 euros.",
        "Delivery takes 3 days and costs 5 euros. Express delivery costs 15 euros.",
    ),
    ("Take it once daily with food.", "How?", "Take it once a day.", "Take it twice daily."),
    ('{"in_stock": 7}', "How many are in stock?", "There are 7.", "There are 12."),
    ('{"in_stock": 7}', "How many are in stock?", "Seven.", "3"),
    (ORDER, "Where is it?", "It is due on 29 December.", "It is due on 27 December."),
    ('{"id": 9, "state": "refunded"}', "Refund 9.", "I've refunded it.", "I've rescheduled it."),
    ('{"name": "Bogo", "wifi": false}', "Describe it.", "Bogo has no WiFi.", "Bogo offers WiFi."),
    (
        "{'name': 'Bogo', 'petsAllowed': False}",
        "Dogs?",
        "Pets are not allowed.",
        "Pets are allowed.",
    ),
    ('{"closes": "17:00"}', "When does it close?", "It closes at 5 pm.", "It closes at 5 am."),
    ("Die Kaution beträgt 1.250 Euro.", "Wie hoch ist sie?", "Sie ist 1250 €.", "Sie ist 125 €."),
    (
        "Write to help@acme.example.",
        "Who can help?",
        "Email help@acme.example.",
        "Email care@acme.example.",
    ),
    ("Oil a 9x13 inch dish.", "How?", "Oil a 9×13-inch dish.", "Oil a 9×11-inch dish."),
    ("She is on a weeklong trip.", "How long?", "The trip is a week.", "The trip is a month."),
    ("He played in 2007-11.", "When?", "He played from 2007 to 2011.", "He played until 2012."),
    ("One F-15E squadron came.", "What came?", "F-15Es came.", "F-16Cs came."),
    ("Red urine can signal infection.", "Why?", "May signal infection.", "It is red in May."),
    (
        "She will be unable, due to her illness, to attend court hearings.",
        "Will she come?",
        "She will be unable to attend court hearings.",
        "She will be unable to attend for 6 months.",
    ),
    (
        "Cycling has the advantage of a low impact.",
        "Why cycle?",
        "Cycling has the added advantage of a low impact.",
        "I have added cycling.",
    ),
    (CLINIC, "Number?", "Call +1 415 555 0132.", "Call 415-555-0123."),
    ('{"birth_year": 1990}', "When?", "In 1990.", "In 1991."),
    ("It has 4.5 stars.", "How good?", "It has 4.5 stars.", "It has 4 stars."),
    ("Headcount was 3,140.", "How many?", "More than 3,000.", "More than 4,000."),
    ("We expect $1.62-$1.65 billion.", "The least?", "$1.62 billion.", "$1.62 million."),
    ("It needs version 4.2.", "Which version?", "It needs v4.2.", "It needs v4.3."),
    (CSV, "In February?", "February had 1,350 and 2.8% churn.", "February had 1,530."),
    (
        "month\tsignups\tchurn\nJanuary\t1200\t3.1%\nFebruary\t1350\t2.8%\n",
        "Churn?",
        "It fell from 3.1% to 2.8%.",
        "It fell to 2.1%.",
    ),
    ('{"duration_minutes": 585}', "How long?", "It takes 9h 45m.", "It takes 7h 45m."),
    ("Notice is fourteen (14) days.", "How long?", "It is 2 weeks.", "It is 14 weeks."),
    ("保修期为2年。", "保修多久？", "保修期为2年。", "保修期为3年。"),
]
# A question, a draft, and other answers.
AGREEING = [
    ("What was raised?", "They raised $4,200,000.", "$4.2 million was raised.", "USD 4.2M"),
    ("What is the rate?", "The rate is 12%.", "It is 0.12.", "Twelve percent."),
    ("When is dinner?", "Dinner is at 18:00.", "At 6 PM.", "It starts at 6 p.m."),
    ("When is it due?", "It is due on 2026-03-05.", "March 5.", "On 5 March 2026."),
    ("When will it come?", "It arrives Dec 29.", "It arrives on December 29th."),
    ("How heavy?", "It weighs 1.5 kilograms.", "1.5 kg", "About 1,500 g."),
    ("How long is the lease?", "It runs for two years.", "24 months.", "The lease lasts 2 years."),
    ("When is check-in?", "Check-in starts at noon.", "From 12:00."),
    ("How long is it?", "It takes an hour and a half.", "90 minutes.", "1 h 30 min."),
    ("What share failed?", "A quarter of them failed.", "25% failed."),
    ("Which version?", "The latest version is v3.2.1.", "Version 3.2.1."),
    ("Wie hoch ist die Miete?", "Sie beträgt 1.480,50 €.", "1480,50 Euro.", "1 480,50 €"),
    ("What was lost?", "Half a million dollars.", "$500,000."),
    ("What is the fine?", "A hundred and fifty dollars.", "$150."),
    ("What is the salary?", "It is ₹1,00,000.", "100000 rupees."),
    ("What is the fee?", "It is 50 cents.", "$0.50."),
    ("How many eggs?", "You need a dozen.", "12 eggs."),
    ("How long is the tour?", "It takes 1½ hours.", "90 minutes.", "1 1/2 hours."),
    ("How much flour?", "Use .5 kg.", "500 g."),
    ("How fast?", "At 60 km/h.", "60 kilometres per hour.", "60 km/hr"),
    ("When is the launch?", "In Q3 2026.", "In the third quarter of 2026."),
    ("Which days?", "Mon-Fri.", "Mondays to Fridays."),
    ("Which number?", "Call +44 20 7946 0958.", "Call 020 7946 0958."),
    ("Quel est le prix ?", "Il coûte 12,50 €.", "Le prix est de 12,5 euros."),
    ("¿Cuántos días hay?", "Hay treinta días.", "Son 30 días."),
    ("珠穆朗玛峰有多高？", "珠穆朗玛峰高8848米。", "8848米。"),
    (
        "Can she attend the hearing?",
        "She can't attend the hearing for four months.",
        "She is unable to attend the hearing for four months.",
    ),
    ("Who won?", "France beat Croatia.", "Croatia was beaten by France.", "France won."),
    ("Where was it?", "It was located in Jamestown.", "The colony was settled in Jamestown."),
    ("How long is the trial?", "The trial lasts 14 days [1].", "The trial lasts 14 days [2][3]."),
    ("Is breakfast included?", "No, breakfast is not provided.", "No, there is no breakfast."),
    (
        "What is 15% of 80?",
        "10% of 80 is 8, and 5% is 4. 8 + 4 = 12. So the answer is 12.",
        "0.15 × 80 = 12",
        "We compute $\\frac{15}{100} \\cdot 80$, which gives $\\boxed{12}$.",
    ),
    (
        "Give the order as JSON.",
        '{"id": 7, "paid": true, "items": ["tea", "jam"]}',
        '```json\n{"items": ["jam", "tea"], "paid": true, "id": 7.0}\n```',
    ),
    ("Which city?", "[THINK]Bergen? I don't know.[/THINK]Oslo.", "<think>Not sure.</think>Oslo."),
]
DISAGREEING = [
    ("What is the dose?", "Take 50 mg a day.", "Take 50 mcg a day."),
    ("How long?", "It takes 6 months.", "It takes 6 weeks."),
    ("What is the balance?", "It stands at -$340.", "It stands at $340."),
    ("When is the bus?", "It leaves at 7 P.M.", "It leaves at 7 A.M."),
    ("When is the train?", "It leaves at 7:15 PM.", "It leaves at 7:15 AM."),
    ("What is the fee?", "It is 50 cents.", "It is $50."),
    ("How many?", "There are 10².", "There are 102."),
    ("Which number?", "Call (415) 555-0132.", "Call (415) 555-0123."),
    ("What orbits what?", "It orbits the Sun.", "It orbits the Moon."),
    ("Which grade?", "She got an A+.", "She got an A-."),
    ("What is the ratio?", "It is 1/2.", "It is 2/1."),
    ("How often?", "Take it twice a day.", "Take it twice a week."),
    ("And the deposit?", "The deposit is refundable.", "The deposit is non-refundable."),
    ("Where do I write?", "Write to help@acme.example.", "Write to billing@acme.example."),
    ("Is Sydney the capital?", "Yes.", "The capital is Canberra."),
    ("Who signed it?", "Jones signed it.", "Jon signed it."),
    ("Et les fuites ?", "Les fuites sont couvertes.", "Les fuites ne sont pas couvertes."),
    ("Und Hunde?", "Hunde sind im Hotel erlaubt.", "Hunde sind im Hotel nicht erlaubt."),
    ("¿Y el envío?", "El envío está incluido.", "El envío no está incluido."),
    ("珠穆朗玛峰有多高？", "珠穆朗玛峰高8848米。", "珠穆朗玛峰高7848米。"),
    ("What do I need?", "1. A helmet\n2. A lock\n3. Lights", "1. A map\n2. Water\n3. Gloves"),
    ("What is 15% of 80?", "10% of 80 is 8. 8 + 4 = 12.", "10% of 80 is 8. 8 + 5 = 13."),
    ("Which city?", "<think>Oslo or Bergen.</think>Oslo.", "<think>Oslo or Bergen.</think>Bergen."),
]


def check(context, question, answer):
    guard = Guard({"detectors": {"grounding": {"checker": "words"}}})
    return guard.check(question, answer, context=context)


def doubt(context, answer, question="What is there to know?"):
    return check(context, question, answer).signals["unsupported"]


def ask(question, draft, *others):
    guard = Guard(policy(), model=ScriptedModel(draft, others))
    return guard, guard.ask(question)


@pytest.mark.parametrize("context, question, right, wrong", SOURCES, ids=[c[3] for c in SOURCES])
def test_a_value_passes_in_any_spelling_and_another_does_not(context, question, right, wrong):
    assert doubt([context], right, question) < 0.5 < doubt([context], wrong, question)


@pytest.mark.parametrize(
    "context, right, wrong",
    [
        ("The fee is 1,500 euros.\nThe deposit is 2,000 euros.", "It is €2000.", "It is €2."),
        ("The job ended at 10:24:05.", "It ended at 10:24.", "It ended at 10:00."),
        ("The job ended at 10:24:05.", "It ended at 10:24:05.", "It ended at 10:24:50."),
        ("It comes on 05/03/2026 and 25/03/2026.", "On 5/3/2026.", "On 3 May 2026."),
        ("It comes on 05/03/2026 and 25/03/2026.", "On 25 March 2026.", "On 03/05/2026."),
        ("<p>The fee is 1&nbsp;250&nbsp;&euro;.</p>", "The fee is €1,250.", "The fee is €250."),
        ('{"manager": "Zo\\u00eb Br\\u00f8nnum"}', "Zoë Brønnum.", "Ada Holt."),
    ],
)
def test_a_value_is_read_as_it_is_written(context, right, wrong):
    assert doubt([context], right) < 0.5 < doubt([context], wrong)


@pytest.mark.parametrize("answer", ["It is 30 days.", "Paris.", "It is made of oak."])
def test_nothing_supports_an_answer_after_an_empty_search(answer):
    signals = check([], "Is the desk returnable?", answer).signals
    assert (signals["unsupported"] > 0.5, signals["context_length"]) == (True, 0)


@pytest.mark.parametrize(
    "passage", ['{"hotel": "El Cortez", "city": "Las Vegas"}', "Los Angeles, Las Vegas, El Paso"]
)
def test_a_passage_that_looks_foreign_does_not_turn_the_check_off(passage):
    assert doubt([passage], "Guests get unlimited storage and a dedicated manager.") > 0.5


@pytest.mark.parametrize(
    "answer, cause",
    [
        ("Yes, you can.", "a bare yes or no"),
        ("Ja, nehmen Sie das Mittel auch in der Schwangerschaft ein.", "across languages"),
    ],
)
def test_what_words_cannot_read_fails_the_check_and_says_so(answer, cause):
    decision = check(["Do not take it in pregnancy. It is not safe."], "May I take it?", answer)
    assert (decision.action, decision.checked) == ("abstain", False)
    assert cause in decision.error and "`model`" in decision.error


def test_a_doubt_beside_a_file_that_words_cannot_read_fails_the_check():
    attached = {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA"}}
    question = [{"role": "user", "content": [attached, {"type": "text", "text": "How long?"}]}]
    assert check([WARRANTY], question, "It lasts 2 years.").checked
    assert "images or files" in check([WARRANTY], question, "It lasts 9 years.").error


def test_a_heading_a_source_line_and_a_sentence_beside_a_sum_are_all_read():
    for draft in (
        "## Extensions cost $90\n\nThe warranty lasts 2 years.",
        "The warranty lasts 2 years.\n\nSource: https://example.org/terms",
        "Refunds take 90 days. The warranty lasts 2 years. 2 × 1 = 2.",
        "The warranty lasts 2 years. Would you like the $40 extension?",
    ):
        assert doubt([WARRANTY], draft) > 0.5, draft


LINES = st.lists(
    st.tuples(
        st.sampled_from(["INV-{0}: ${1}, due 2026-03-{2:02}", "Room {0} seats {1} at {2}:15."]),
        *(st.integers(1, most) for most in (9999, 5000, 23)),
    ).map(lambda each: each[0].format(*each[1:]))
    | st.from_regex(r"[A-Z][a-z]{2,8}( [a-z]{2,8}| \d{1,4}([.,]\d{3})?){1,6}\.", fullmatch=True),
    min_size=1,
    max_size=30,
)


@given(LINES, st.sampled_from(["", "- "]))
def test_a_verbatim_copy_always_passes(lines, bullet):
    assert doubt(["\n".join(lines)], "\n".join(bullet + line for line in lines)) < 0.5


PIECES = st.sampled_from([*"{}[]\"':,|\n -$", "a", "wifi", "false", "1", "No ", "1e999", "```"])
TEXTS = st.text(max_size=40) | st.lists(PIECES, max_size=25).map("".join)


@given(st.lists(TEXTS, max_size=2), TEXTS.filter(str.strip))
def test_any_context_and_draft_get_a_score_or_a_cause(context, draft):
    decision = check(context, "What?", f"So {draft}")
    assert "`words` cannot" in (decision.error or "") or 0 <= decision.signals["unsupported"] <= 1


def test_an_index_takes_memory_in_proportion_to_its_sources():
    def peak(rows):
        table = "\n".join(f"{n},{n * 7 % 1000},{n * 13 % 997}.5" for n in range(rows))
        request = Request.of("What?", context=[table])
        tracemalloc.start()
        try:
            assert len(index.index_of(request).lines) >= rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(2000) < 6 * peak(500)


def test_the_splitter_is_given_a_long_line_in_stretches(monkeypatch):
    given, split = [], reading.get_sentence_boundaries

    def watched(code, text):
        given.append(len(text))
        return split(code, text)

    monkeypatch.setattr(reading, "get_sentence_boundaries", watched)
    sentence = "这款产品的保修期为两年。"
    assert [part.text for part in reading.read(sentence * 1000).parts] == [sentence] * 1000
    assert max(given) <= 4000


@pytest.mark.parametrize("case", AGREEING, ids=lambda case: case[1][:30])
def test_probes_with_the_same_values_agree(case):
    question, draft, *others = case
    assert [ask(question, draft, other)[1].action for other in others] == ["allow"] * len(others)


@pytest.mark.parametrize("case", DISAGREEING, ids=lambda case: case[1][:30])
def test_another_fact_in_the_same_place_disagrees_both_ways(case):
    question, one, other = case
    for decision in (ask(question, one, other)[1], ask(question, other, one)[1]):
        assert (decision.action, decision.rule) == ("abstain", "unstable")


@pytest.mark.parametrize(
    ("answer", "details", "label"),
    [
        ("Karsk is a village in Norway. It lies {} metres above the sea.", [310, 95], "sentence 2"),
        (json.dumps({"guest": "Ida Berg", "refundable": "{}"}), ["yes", "never"], "refundable"),
    ],
)
def test_one_unsteady_detail_decides_and_only_the_log_names_it(answer, details, label):
    guard, decision = ask("Tell me more.", *(answer.replace("{}", str(each)) for each in details))
    assert decision.action == "abstain"
    worst = max(guard.audit.get(decision.id).parts, key=lambda part: part.score)
    assert worst.label == label and str(details[0]) in worst.text
    assert worst.quotes[0].stance == "contradicted" and str(details[1]) in worst.quotes[0].text
    assert worst.quotes[0].text not in repr(decision)


def test_fitting_finds_the_feature_that_tells_and_few_rows_change_little():
    rows = [Example([{"a": 1.0}, {"b": 1.0}], [True, False])] * 200
    weights = fit_weights(rows, Weights())
    assert weights.probability({"a": 1}) > 0.95 > 0.05 > weights.probability({"b": 1})
    nudged = fit_weights([Example([{"new_figure": 1.0}], None)], shipped())
    assert 0 < nudged.weights["new_figure"] - shipped().weights["new_figure"] < 0.5


def test_the_list_of_features_has_all_that_are_measured_or_shipped():
    examples = (example_of(Request.of(q, context=[c]), a, True, ()) for c, q, _, a in SOURCES)
    measured = {name for example in examples for part in example.features for name in part}
    assert measured | shipped().weights.keys() <= FEATURES
