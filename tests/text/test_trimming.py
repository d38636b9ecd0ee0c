import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail.text.reading import read
from guardrail.text.trimming import CannotTrim, trim

GAP = "[Something was left out here.]"
TABLE = "| Plan | Seats |\n|---|---|\n"


def cut(text):
    """Trim the parts that have the word "wrong"."""
    reading = read(text)
    return trim(reading, [(p.start, p.end) for p in reading.parts if "wrong" in p.text.lower()])


@pytest.mark.parametrize(
    "draft, left",
    [
        ("Cats purr. Cows are wrong. Dogs bark.", "Cats purr. Dogs bark."),
        ("Cows are wrong.  Dogs bark. Hens are wrong.", "Dogs bark."),
        ("Cats purr.\n\nCows are wrong.\n\nDogs bark.", "Cats purr.\n\nDogs bark."),
        ("Cats purr.\r\n\r\nCows are wrong.\r\n\r\nDogs bark.", "Cats purr.\r\n\r\nDogs bark."),
        ("猫很可爱。牛是wrong。狗会叫。", "猫很可爱。狗会叫。"),
        (
            "Pets:\n\n- wrong cows\n- cats\n- wrong hens\n\nAll bite.",
            "Pets:\n\n- cats\n\nAll bite.",
        ),
        ("- Cows are wrong. Cats purr.\n- Dogs bark.", "- Cats purr.\n- Dogs bark."),
        ("- Wrong cows\n  - horns\n- Dogs\n  - tails", "- Dogs\n  - tails"),
        ("Cats purr. You also get:\n- wrong cows\n- wrong hens", "Cats purr."),
        ("Cats purr.\n\nThe 2 wrong pets are banned:\n- cows\n- hens", "Cats purr."),
        ("# Pets\n## Cows\nCows are wrong.\n## Cats\nCats purr.", "# Pets\n## Cats\nCats purr."),
        ("**Cows**\nCows are wrong.\n\n**Cats**\nCats purr.", "**Cats**\nCats purr."),
        (f"{TABLE}| wrong | 1 |\n| Pro | 5 |", f"{TABLE}| Pro | 5 |"),
        (f"Cats purr.\n\n{TABLE}| wrong | 1 |\n\nDogs bark.", "Cats purr.\n\nDogs bark."),
        ("**Cows are wrong. Cats purr.** Dogs bark.", "Cats purr. Dogs bark."),
        ("**Cats purr. Cows are wrong.** Dogs bark.", "Cats purr. Dogs bark."),
        ("**Cats purr.** Cows are wrong. *Dogs* bark.", "**Cats purr.** *Dogs* bark."),
        ("Cats purr. *Dogs bark. Cows are wrong.*", "Cats purr. Dogs bark."),
        ("> Cats purr.\n> Cows are wrong.\n> Dogs bark.", "> Cats purr.\n> Dogs bark."),
        ("Cows are wrong.\n\nRun:\n```sh\nls  -l\n```", "Run:\n```sh\nls  -l\n```"),
        ("<think>Hm.</think>\nCows are wrong. Cats purr.", "Cats purr."),
    ],
)
def test_what_is_left_is_well_formed(draft, left):
    assert cut(draft).text == left


@pytest.mark.parametrize(
    "draft, left",
    [
        ("1. Unplug it.\n2. Press wrong.\n3. Wait.", f"1. Unplug it.\n2. {GAP}\n3. Wait."),
        ("1. Unplug it. Press wrong.\n2. Wait.", f"1. Unplug it. {GAP}\n2. Wait."),
        ("1. Set up:\n   - Press wrong\n2. Wait.", f"1. {GAP}\n2. Wait."),
        ("1. Set up:\n   - wrong\n   - Plug in", f"1. Set up:\n   - {GAP}\n   - Plug in"),
        ("The steps:\n- Press wrong\n- Wait", f"The steps:\n- {GAP}\n- Wait"),
        ("First, unplug it. Press wrong. Then wait.", f"First, unplug it. {GAP} Then wait."),
        ("Step 1: Press wrong.\n\nStep 2: Wait.", f"{GAP}\n\nStep 2: Wait."),
        ("Resets are safe. Do this:\n1. Press wrong.\n2. Hold wrong.", "Resets are safe."),
    ],
)
def test_a_step_is_marked_in_its_place(draft, left):
    assert cut(draft).text == left


@pytest.mark.parametrize(
    "draft, left",
    [
        ("Yes. Floods are wrong. Claims go online.", "Claims go online."),
        ("No, it isn't. Floods are wrong. Claims go online.", "Claims go online."),
        ("Yes. Floods are covered. Fires are wrong.", "Yes. Floods are covered."),
        ("Basic is cheap. Pro is wrong. It has SSO. It has logs.", "Basic is cheap."),
        ("Pro is dear. It is wrong. It has SSO.", "Pro is dear. It has SSO."),
        ("Pro is dear. Tax is wrong. Therefore, pay more. Cards work.", "Pro is dear. Cards work."),
    ],
)
def test_what_leans_on_a_cut_goes_with_it(draft, left):
    assert cut(draft).text == left


@pytest.mark.parametrize(
    "draft, why",
    [
        ("Hello! Cows are wrong. Have a nice day!", "nothing of substance"),
        ("Yes. Floods are wrong.", "nothing of substance"),
        ("Cats purr.\n```python\nwrong()\n```", "code"),
        ('Cats purr.\n```json\n{"a": "wrong", "b": 1}\n```', "JSON"),
        ('{"a": "wrong", "b": 1}', "JSON"),
        ('{"a": "Cats purr. Cows are wrong. Dogs', "JSON"),
        ("Each costs 3 * 4 = 12 dollars. The final answer is wrong.", "worked"),
        ("Cats purr.", "none of the draft's parts"),
    ],
)
def test_some_drafts_cannot_be_trimmed(draft, why):
    with pytest.raises(CannotTrim, match=why):
        cut(draft)


def test_lead_ins_without_end_are_no_trouble():
    lead_ins = "".join(f"Shelf {n} has:\n" for n in range(1200))
    assert "wrong" not in cut(f"Cats purr.\n\n{lead_ins}Cows are wrong.").text


def test_the_mark_is_in_the_drafts_language():
    draft = (
        "1. Ziehen Sie den Stecker und die Karte.\n2. Das ist wrong.\n3. Warten Sie auf das Licht."
    )
    assert "2. [Hier wurde etwas ausgelassen.]" in cut(draft).text


GLUE = [
    ". ",
    ".\n",
    ".\n\n",
    ":\n- ",
    "\n- ",
    "\n1. ",
    "\n2. ",
    "\n# ",
    "\n  - ",
    "。",
    "\r\n",
    "**",
]
PIECES = st.lists(st.tuples(st.text(max_size=6), st.sampled_from(GLUE), st.booleans()), min_size=2)


@settings(max_examples=200)
@given(PIECES)
def test_offsets_say_exactly_what_is_gone_from_any_text(pieces):
    marked = [f"Word{n}x" for n in range(len(pieces))]
    draft = "".join(
        f"{w} {noise}{glue}" for w, (noise, glue, _) in zip(marked, pieces, strict=True)
    )
    doubted = [word for word, piece in zip(marked, pieces, strict=True) if piece[2]]
    spans = [(draft.index(word), draft.index(word) + len(word)) for word in doubted]
    try:
        trimmed = trim(read(draft), spans)
    except CannotTrim as why:
        assert "Word" not in str(why)
        return
    edges = [edge for span in trimmed.removed for edge in span]
    assert edges == sorted(edges) and edges[0] >= 0 and edges[-1] <= len(draft)
    gone = "\n".join(draft[start:end] for start, end in trimmed.removed)
    assert all(word in gone for word in doubted)
    assert all((word in gone) != (word in trimmed.text) for word in marked)
