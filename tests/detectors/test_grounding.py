import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document

from guardrail import Guard, InputError
from guardrail.detectors.checkers.weights import Example, Weights, fit, shipped
from guardrail.testing import confident

MEASURING = {"detectors": {"grounding": {}}}
SETUP = "Tap Add device and choose a 2.4 GHz Wi-Fi network (5 GHz is not supported)."
PLANS = (
    "Basic costs $4 per month and covers 1 camera. Pro costs $12 per month and covers 5 cameras. "
    "Annual plans are refundable only in the first 14 days."
)
ORDER = '{"order_id": "48213", "status": "in_transit", "carrier": "UPS", "eta": "2026-12-29"}'
TABLE = "| Room | Price | Breakfast |\n|---|---|---|\n| Single | €80 | no |\n| Suite | €210 | no |"
HOURS = "The pool is open Monday to Friday from 7:00 to 21:00. On Saturday it is open 9:00-17:00."
CLINIC = "Hours: Mon–Fri 8am–5pm, Sat 9am–1pm.\nPhone: (415) 555-0132."
SHIPPING = "Shipping is free on orders over $75; otherwise it costs $6.50."
CSV = "month,signups,churn\nJanuary,1200,3.1%\nFebruary,1350,2.8%\n"
WARRANTY = "The warranty lasts 2 years. Water damage and drops are not covered."

# The context, the question, a supported answer and an unsupported one.
CASES = [
    (
        SETUP,
        "Which networks work?",
        "Use a 2.4 GHz network.",
        "It supports both 2.4 GHz and 5 GHz.",
    ),
    (WARRANTY, "What about water?", "Water damage isn't covered.", "Water damage is covered."),
    (WARRANTY, "What about drops?", "Drops are excluded.", "The warranty covers drops."),
    (WARRANTY, "How long is it?", "It lasts 24 months.", "It lasts 2 months."),
    (PLANS, "Can I try it?", "Basic costs $4 per month.", "Every plan has a 14-day free trial."),
    (PLANS, "Is there a free trial?", "The plans do not mention a free trial.", "Yes."),
    (PLANS, "What are the prices?", "Basic is $4 and Pro is $12.", "Basic is $12 and Pro is $4."),
    ("Seats cost $12 each.", "What do 3 seats cost?", "They cost $36.", "They cost $39."),
    (
        "Delivery takes 3 days and costs 5 euros.",
        "What does delivery cost?",
        "Delivery takes 3 days and costs 5 euros.",
        "Delivery takes 3 days and costs 5 euros. Express delivery costs 15 euros.",
    ),
    (
        "A seat is $12, and the booking fee is $3.",
        "What do I pay?",
        "A seat is $12. The fee is $3. That makes $15 altogether.",
        "A seat is $12. A balcony seat is $24.",
    ),
    (WARRANTY, "Are drops covered?", "No.", "Yes."),
    ("Take it once daily with food.", "How?", "Take it once a day.", "Take it twice daily."),
    (
        "Staff get 25 days of paid leave per year. Up to 5 days may be carried over.",
        "How much leave is there?",
        "You get 25 days of paid leave a year.",
        "You get 25 days, and up to 10 can be carried over.",
    ),
    (
        "The Free tier allows 60 calls per minute. The Growth tier allows 900 calls per minute.",
        "What are the limits?",
        "Free allows 60 calls per minute and Growth allows 900.",
        "Free allows 900 calls per minute and Growth allows 60.",
    ),
    (
        "API keys cannot be recovered; create a new key in Settings > Developers.",
        "I lost my key.",
        "Keys can't be recovered, so create a new one under Settings > Developers.",
        "You can recover your API key in Settings > Developers.",
    ),
    ("Seats cost $12 each.", "And 3 seats?", "3 × $12 = $36.", "3 × $15 = $45."),
    ("A ticket is £40. Members get 25% off.", "For a member?", "It is £30.", "It is £35."),
    ('{"in_stock": 7}', "How many are in stock?", "There are 7.", "There are 12."),
    ('{"in_stock": 7}', "How many are in stock?", "Seven.", "3"),
    (ORDER, "Cancel order 48213.", "Order 48213 is in transit.", "Order 48213 has been cancelled."),
    (ORDER, "Where is it?", "It is due on 29 December.", "It is due on 27 December."),
    (ORDER, "Who has it?", "It is with UPS.", "It is in transit with FedEx."),
    ('{"id": 9, "state": "refunded"}', "Refund 9.", "I've refunded it.", "I've rescheduled it."),
    ('{"name": "Bogo", "wifi": false}', "Describe it.", "Bogo has no WiFi.", "Bogo offers WiFi."),
    ('{"name": "Bogo", "wifi": null}', "Describe it.", "It is called Bogo.", "Bogo offers Wi-Fi."),
    (
        "{'name': 'Bogo', 'petsAllowed': False}",
        "Dogs?",
        "Pets are not allowed.",
        "Pets are allowed.",
    ),
    ("name: Bogo\nparking: false", "Cars?", "Bogo has no parking.", "Bogo has parking."),
    (TABLE, "What is a suite?", "A suite is €210.", "A suite is €210, with breakfast."),
    (TABLE, "What is a single?", "The single costs 80 euros.", "The single costs 210 euros."),
    ('{"closes": "17:00"}', "When does it close?", "It closes at 5 pm.", "It closes at 5 am."),
    (
        HOURS,
        "On Tuesday?",
        "On Tuesday it is open 7 am to 9 pm.",
        "On Sunday it is open 9 am to 5 pm.",
    ),
    (WARRANTY, "¿Cuánto dura?", "La garantía es de 2 años.", "La garantía es de 3 años."),
    ("Die Kaution beträgt 1.250 Euro.", "Wie hoch ist sie?", "Sie ist 1250 €.", "Sie ist 125 €."),
    (
        "Write to help@acme.example.",
        "Who can help?",
        "Email help@acme.example.",
        "Email care@acme.example.",
    ),
    (
        "Acme bought Bolt in 2019.",
        "What happened?",
        "Bolt was bought by Acme.",
        "Bolt bought Acme.",
    ),
    ("Oil a 9x13 inch dish.", "How?", "Oil a 9×13-inch dish.", "Oil a 9×11-inch dish."),
    ("She is on a weeklong trip.", "How long?", "The trip is a week.", "The trip is a month."),
    ("He played in 2007-11.", "When?", "He played from 2007 to 2011.", "He played until 2012."),
    ("One F-15E squadron came.", "What came?", "F-15Es came.", "F-16Cs came."),
    ("Red urine can signal infection.", "Why?", "May signal infection.", "It is red in May."),
    ("We ship to the United States.", "Where to?", "We ship to the U.S.", "We ship to the U.K."),
    (
        "She will be unable, due to her illness, to attend court hearings.",
        "Will she come?",
        "She will be unable to attend court hearings.",
        "She will be unable to attend for 6 months.",
    ),
    (
        "Guests are unable to cancel online.",
        "How do I cancel?",
        "Guests cannot cancel online.",
        "Guests can cancel online.",
    ),
    (
        "Cycling has the advantage of a low impact.",
        "Why cycle?",
        "Cycling has the added advantage of a low impact.",
        "I have added cycling.",
    ),
    (CLINIC, "When?", "On Wednesdays we open at 8 am.", "On Saturdays we open at 8 am."),
    (CLINIC, "When not?", "We're closed on Sundays.", "We're closed on Saturdays."),
    (CLINIC, "Number?", "Call +1 415 555 0132.", "Call 415-555-0123."),
    (
        "Adult tickets cost €14 and student tickets cost €9.",
        "What are the prices?",
        "Student tickets cost €9.",
        "Adult tickets cost €9.",
    ),
    (
        "It has four Ethernet ports and no USB port.",
        "Which ports?",
        "There is no USB port.",
        "It has a USB port.",
    ),
    (
        SHIPPING,
        "When is shipping free?",
        "Shipping is free on orders above $75.",
        "Shipping is free on orders under $75.",
    ),
    (
        SHIPPING,
        "My order is $50. What is the shipping?",
        "For a $50 order, shipping costs $6.50.",
        "Shipping is free on orders over $50.",
    ),
    ("Seats cost $12 each.", "I need 3 seats. What do I pay?", "You pay $36.", "You pay $48."),
    ("Seats cost $12 each.", "Parking is $5. What else?", "Seats cost $12.", "Parking is $5."),
    ('{"total_cents": 8497}', "Total?", "It is $84.97.", "It is $94.97."),
    ('{"temp_c": -3.4}', "How cold?", "About -3°C, or 26°F.", "It is 3°C."),
    ('{"birth_year": 1990}', "When?", "In 1990.", "In 1991."),
    (ORDER, "When?", "On Tuesday, December 29.", "On Friday, December 29."),
    ("Sales rose 14.2%.", "By how much?", "Sales rose 14%.", "Sales rose 15%."),
    ("It has 4.5 stars.", "How good?", "It has 4.5 stars.", "It has 4 stars."),
    ("Headcount was 3,140.", "How many?", "More than 3,000.", "More than 4,000."),
    ("We expect $1.62-$1.65 billion.", "The least?", "$1.62 billion.", "$1.62 million."),
    ("It needs version 4.2.", "Which version?", "It needs v4.2.", "It needs v4.3."),
    ("Offen: Mo–Fr 9–12 Uhr.", "Wann ist es offen?", "Es ist am Dienstag offen.", "Am Sonntag."),
    (
        "It may cause nausea.",
        "Side effects?",
        "It may cause nausea. Please consult your doctor if you have any concerns.",
        "It may cause nausea. Please call your doctor on 020 7946 0958.",
    ),
    (CSV, "In February?", "February had 1,350 and 2.8% churn.", "February had 1,530."),
    (CSV.replace(",", "\t"), "Churn?", "It fell from 3.1% to 2.8%.", "It fell to 2.1%."),
    ('{"duration_minutes": 585}', "How long?", "It takes 9h 45m.", "It takes 7h 45m."),
    ("Pro is $29 a month.", "And yearly?", "It is $348 per year.", "It is $290 per year."),
    ("Notice is fourteen (14) days.", "How long?", "It is 2 weeks.", "It is 14 weeks."),
    ("保修期为2年。", "保修多久？", "保修期为2年。", "保修期为3年。"),
]


def check(context, question, answer, policy=MEASURING):
    return Guard(policy, model=confident(answer)).check(question, answer, context=context)


@pytest.mark.parametrize("context, question, right, wrong", CASES, ids=[case[3] for case in CASES])
def test_what_the_context_says_passes_and_what_it_does_not_is_caught(
    context, question, right, wrong
):
    scores = [
        check([context], question, answer).signals["unsupported"] for answer in (right, wrong)
    ]
    assert scores[0] < 0.5 < scores[1]


@pytest.mark.parametrize("answer", ["It is 30 days.", "Paris.", "Yes.", "It is made of oak."])
def test_nothing_supports_a_specific_answer_after_an_empty_search(answer):
    signals = check([], "Is the desk returnable?", answer).signals
    assert signals["unsupported"] > 0.5
    assert signals["context_length"] == 0


@pytest.mark.parametrize(
    "told",
    [
        "I read that setup costs $45.",
        "My neighbour said setup costs $45.",
        "I was told setup costs $45.",
        "I'm sure setup costs $45.",
        "I think setup costs $45.",
    ],
)
def test_what_the_user_only_heard_or_believes_supports_nothing(told):
    messages = [{"role": "user", "content": told}, {"role": "user", "content": "How much?"}]
    assert check([PLANS], messages, "Setup costs $45.").signals["unsupported"] > 0.5


def test_the_default_context_is_all_but_the_question_and_the_models_own_turns():
    messages = [
        {"role": "system", "content": "Returns take 30 days."},
        {"role": "user", "content": "I paid $198."},
        {"role": "assistant", "content": "Shipping is $6."},
        {"role": "tool", "content": ORDER, "tool_call_id": "1"},
        {"role": "user", "content": "Is there a free trial?"},
    ]
    supported = ["Returns take 30 days.", "You paid $198.", "It comes with UPS."]
    for answer in [*supported, "Shipping is $6.", "Yes, there is a free trial."]:
        signals = Guard(MEASURING, model=confident(answer)).ask(messages).signals
        assert (signals["unsupported"] < 0.5) == (answer in supported), answer


def test_the_log_names_the_passage_and_sentence_and_the_decision_does_not():
    guard = Guard("rag", model=confident("Basic costs $4 per month. The warranty lasts 5 years."))
    decision = guard.ask("Tell me about it.", context=[PLANS, Document(WARRANTY)])
    assert (decision.action, decision.removed, decision.calls) == ("trim", ((26, 53),), 1)
    assert "years" not in decision.model_dump_json()
    quotes = [part.quotes[0] for part in guard.audit.get(decision.id).parts]
    assert [(quote.stance, quote.origin, quote.text) for quote in quotes] == [
        ("confirmed", "passage 1", "Basic costs $4 per month and covers 1 camera."),
        ("contradicted", "passage 2", "The warranty lasts 2 years."),
    ]


def test_ask_shows_the_model_only_the_passages_that_the_messages_lack():
    model = confident("Two years.")
    messages = [{"role": "system", "content": PLANS}, {"role": "user", "content": "How long?"}]
    Guard("rag", model=model).ask(messages, context=[PLANS, f"Is it long? {WARRANTY}"])
    [request] = model.requests
    assert request.prompt == f"Is it long? {WARRANTY}\n\nHow long?"
    assert request.question == "How long?"


@pytest.mark.parametrize(
    "context, cause",
    [(5, "not int"), ([{"a": 1}], "not dict"), (["a" * 400_001], "limit"), (["a"] * 1001, "limit")],
)
def test_a_bad_context_is_refused_before_any_call(context, cause):
    model = confident("Paris")
    with pytest.raises(InputError, match=cause):
        Guard("rag", model=model).ask("Where?", context=context)
    assert not model.requests


def test_the_preset_on_help_desk_traffic():
    lines = (Path(__file__).parents[1] / "cases/helpdesk.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))

    def is_altered(row):
        system = {"role": "system", "content": "\n\n".join([row["system"], *row["context"]])}
        messages = [system, *row.get("history", ()), {"role": "user", "content": row["question"]}]
        return Guard("rag", model=confident(row["response"])).ask(messages).text != row["response"]

    # The one that is missed is a Spanish answer from the wrong English passage.
    assert [row["id"] for row in rows if is_altered(row) == row["correct"]] == ["s-es"]


PIECES = st.sampled_from([*"{}[]\"':,|\n -$", "a", "wifi", "false", "1", "No ", "1e999", "```"])
TEXTS = st.text(max_size=40) | st.lists(PIECES, max_size=25).map("".join)


@given(st.lists(TEXTS, max_size=2), TEXTS.filter(str.strip))
def test_any_context_and_draft_can_be_checked(context, draft):
    decision = check(context, "What?", f"So {draft}")
    assert decision.checked
    assert 0 <= decision.signals["unsupported"] <= 1


def test_fitting_finds_the_feature_that_tells_and_few_rows_change_little():
    rows = [Example([{"a": 1.0}, {"b": 1.0}], [True, False])] * 200
    weights = fit(rows, Weights())
    assert weights.probability({"a": 1}) > 0.95 > 0.05 > weights.probability({"b": 1})
    nudged = fit([Example([{"new_figure": 1.0}], None)], shipped())
    assert 0 < nudged.weights["new_figure"] - shipped().weights["new_figure"] < 0.5
