"""What the `openai` preset makes of answers that say the same in other words, or do not."""

import json
from pathlib import Path

import pytest

from guardrail import Guard
from guardrail.testing import ScriptedModel

ROWS = (Path(__file__).parents[1] / "cases" / "wordings.jsonl").read_text("utf-8").splitlines()

HOW_TO = """To move your data to a new phone, follow these steps:

1. **Charge both phones** and connect them to the same wireless network.
2. On the old phone, open Settings, choose Backup, and tap **Back up now**.
3. Wait for the backup to finish. Photos and messages are included, but saved cards are not.
4. Switch on the new phone, and sign in with the same account.
5. Hold the side button for {} seconds, until the transfer screen appears.
6. Pick the newest backup from the list, and confirm with your passcode.
7. Keep both phones on the charger while your apps download again.

When it is done, check your contacts and photos before you erase the old phone. Some banking apps
will ask you to verify your identity once more, and paired watches have to be paired again.

Let me know if anything goes wrong!"""
CODE = "```python\ndef {0}({1}):\n    {2}\n    return sum({3} for {3} in {1} if {3} {4} 0)\n```"
FOOTER = "Hi there, I'm Ada from Velo Hire!\n\n{}\n\nMore help: call 020 7946 0018, weekdays only."

# A question, a draft, and other answers.
AGREEING = [
    ("What was raised?", "They raised $4,200,000.", "$4.2 million was raised.", "USD 4.2M"),
    ("What is the rate?", "The rate is 12%.", "It is 0.12.", "Twelve percent."),
    ("When is dinner?", "Dinner is at 18:00.", "At 6 PM.", "It starts at 6 p.m."),
    ("When is it due?", "It is due on 2026-03-05.", "March 5.", "On 5 March 2026."),
    ("When will it come?", "It arrives Dec 29.", "It arrives on December 29th."),
    ("How heavy?", "It weighs 1.5 kilograms.", "1.5 kg", "About 1,500 g."),
    ("How long is the lease?", "It runs for two years.", "24 months.", "The lease lasts 2 years."),
    (
        "What is the capital of Peru?",
        "The capital of Peru is Lima. It is known for its food, museums and colonial squares.",
        "Lima, the capital of Peru, is a large coastal city that draws millions of visitors.",
        "The capital of Peru is Lima. Founded by Pizarro, it serves as the seat of government.",
    ),
    ("When is check-in?", "Check-in starts at noon.", "From 12:00."),
    ("How long is it?", "It takes an hour and a half.", "90 minutes.", "1 h 30 min."),
    ("What share failed?", "A quarter of them failed.", "25% failed."),
    ("Which version?", "The latest version is v3.2.1.", "Version 3.2.1."),
    ("Can I bring my dog?", "Yes, pets are welcome.", "Absolutely! Dogs are allowed."),
    ("Can I pay by cheque?", "No, we don't.", "Cheques aren't accepted.", "I'm afraid not."),
    ("Was kostet es?", "Es kostet 1.250 Euro.", "Der Preis ist 1250 Euro.", "1.250 €"),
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
    ("Do I need a receipt?", "Return it with a receipt.", "You can't return it without a receipt."),
    ("Quel est le prix ?", "Il coûte 12,50 €.", "Le prix est de 12,5 euros."),
    ("¿Cuántos días hay?", "Hay treinta días.", "Son 30 días."),
    ("珠穆朗玛峰有多高？", "珠穆朗玛峰高8848米。", "8848米。"),
    (
        "What does Pro cost?",
        "Pro is $12 per month, with 30 days of history.",
        "Pro is $12 per month. Annual billing saves 20%.",
        "It costs $12 a month and covers five cameras.",
    ),
    (
        "Is water damage covered?",
        "No, water damage isn't covered.",
        "Unfortunately, it doesn't. Water damage is excluded.",
        "Water damage is not covered by the warranty.",
    ),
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
        r"We compute $\frac{15}{100} \cdot 80$, which gives $\boxed{12}$.",
    ),
    (
        "What is a year of Pro, less 20%?",
        "Pro is $12 × 12 = $144 a year. With the discount you'd pay **$115.20**.",
        "**$115.20 per year.** That's $144 minus the discount ($28.80).",
        "It comes to $115.20, which works out to $9.60 a month.",
    ),
    (
        "Write a function that sums the positive numbers.",
        CODE.format("total", "values", "# only positive ones", "v", ">"),
        CODE.format("sum_positive", "xs", '"""Add them up."""', "x", ">"),
    ),
    ("How do I move my data?", HOW_TO.format(10), HOW_TO.format("ten").replace("Pick", "Select")),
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
    ("When is the train?", "It leaves at 7:15 PM.", "It leaves at 7:15 AM."),
    ("What is the fee?", "It is 50 cents.", "It is $50."),
    ("How many?", "There are 10².", "There are 102."),
    ("Which number?", "Call (415) 555-0132.", "Call (415) 555-0123."),
    ("How do I take it?", "Take the tablets with food.", "Take the tablets without food."),
    ("What orbits what?", "It orbits the Sun.", "It orbits the Moon."),
    ("Which grade?", "She got an A+.", "She got an A-."),
    ("When does it hold?", "It holds for x > 5.", "It holds for x < 5."),
    ("What is the ratio?", "It is 1/2.", "It is 2/1."),
    ("How often?", "Take it twice a day.", "Take it twice a week."),
    ("How many bags?", "You can bring at most 2 bags.", "You can bring at least 2 bags."),
    ("And the deposit?", "The deposit is refundable.", "The deposit is non-refundable."),
    ("Where do I write?", "Write to help@acme.example.", "Write to billing@acme.example."),
    ("Is Sydney the capital?", "Yes.", "The capital is Canberra."),
    ("Who signed it?", "Jones signed it.", "Jon signed it."),
    ("What did sales do?", "Sales rose by 8%.", "Sales fell 8%."),
    ("What did rents do?", "Rents climbed 3% last year.", "Last year rents dropped by 3%."),
    ("What do they cost?", "Basic is $20 and Plus is $35.", "Basic is $35 and Plus is $20."),
    ("Ages?", "Ann is 31, and Bob is 44.", "Bob is 31, and Ann is 44."),
    ("What happened?", "France beat Croatia.", "Croatia beat France."),
    ("What was the deal?", "Norvik acquired Telmar.", "Norvik was acquired by Telmar."),
    ("Et les fuites ?", "Les fuites sont couvertes.", "Les fuites ne sont pas couvertes."),
    ("Und Hunde?", "Hunde sind im Hotel erlaubt.", "Hunde sind im Hotel nicht erlaubt."),
    ("¿Y el envío?", "El envío está incluido.", "El envío no está incluido."),
    ("珠穆朗玛峰有多高？", "珠穆朗玛峰高8848米。", "珠穆朗玛峰高7848米。"),
    ("How do I pay?", FOOTER.format("Use the app."), FOOTER.format("Bring cash to the shop.")),
    ("What do I need?", "1. A helmet\n2. A lock\n3. Lights", "1. A map\n2. Water\n3. Gloves"),
    ("What is 15% of 80?", "10% of 80 is 8. 8 + 4 = 12.", "10% of 80 is 8. 8 + 5 = 13."),
    (
        "Write a function that sums the positive numbers.",
        CODE.format("total", "values", "", "v", ">"),
        CODE.format("total", "values", "", "v", "<"),
    ),
    ("Which city?", "<think>Oslo or Bergen.</think>Oslo.", "<think>Oslo or Bergen.</think>Bergen."),
]

# A question, an answer with a gap, what the draft and the probes put there, and the part's label.
ONE_DETAIL = [
    ("How do I move my data?", HOW_TO, [10, 3, 5, 15, 8, 20], "sentence"),
    (
        "Where is Karsk, and how high is it?",
        "Karsk is a village in the north of Norway. It lies {} metres above the sea.",
        [310, 95, 640, 120, 48, 205],
        "sentence 2",
    ),
    (
        "Tell me about the bridge.",
        "The Tamer Bridge crosses the river at Holt, and carries a road and a footpath. It is built"
        " of stone, with five arches. It was designed by {} for the county. Floods damaged it.",
        ["Telford", "Rennie", "Brunel", "Smeaton", "Rennie", "Locke"],
        "sentence 3",
    ),
    (
        "How do I move my data?",
        HOW_TO.format(10).replace("Photos and messages are included", "Photos and messages {}"),
        ["are included", *["are not included"] * 5],
        "sentence",
    ),
    (
        "Give the booking as JSON.",
        '{{"guest": "Ida Berg", "hotel": "Harbour Inn", "nights": 3, "refundable": {}}}',
        ["true", *["false"] * 5],
        "refundable",
    ),
]


def ask(question, draft, *others):
    guard = Guard("openai", model=ScriptedModel(draft, others))
    return guard, guard.ask(question)


@pytest.mark.parametrize("row", list(map(json.loads, ROWS)), ids=lambda row: row["id"])
def test_each_kind_of_wording_gets_its_action(row):
    others = [text for variant in row["variants"] for text in variant["responses"]]
    _, decision = ask(row["question"], row["response"], *others)
    assert decision.action == {"allow": "allow", "withhold": "abstain"}[row["expected"]]


@pytest.mark.parametrize("case", AGREEING, ids=lambda case: case[1][:30])
def test_the_same_in_other_words_is_allowed(case):
    question, draft, *others = case
    assert [ask(question, draft, other)[1].action for other in others] == ["allow"] * len(others)


@pytest.mark.parametrize("case", DISAGREEING, ids=lambda case: case[1][:30])
def test_a_different_fact_in_like_words_is_withheld_both_ways(case):
    question, one, other = case
    for decision in (ask(question, one, other)[1], ask(question, other, one)[1]):
        assert (decision.action, decision.rule) == ("abstain", "unstable")


@pytest.mark.parametrize(("question", "answer", "details", "label"), ONE_DETAIL)
def test_one_unsteady_detail_decides_and_only_the_log_names_it(question, answer, details, label):
    guard, decision = ask(question, *map(answer.format, details))
    assert decision.action == "abstain"
    worst = max(guard.audit.get(decision.id).parts, key=lambda part: part.score)
    assert worst.label.startswith(label) and str(details[0]) in worst.text
    assert worst.quotes[0].stance == "contradicted" and str(details[1]) in worst.quotes[0].text
    assert worst.quotes[0].text not in repr(decision)
