import json

import pytest

from guardrail import InputError
from guardrail.evaluation.datasets import files
from guardrail.evaluation.datasets.reader import Rows
from guardrail.policy.settings import Limits

ROWS = [
    {"id": "a", "question": "Who wrote Les Misérables?", "answers": ["Victor Hugo", "Hugo"]}
    | {"response": "Hugo, in 1862.", "correct": True},
    {"id": "b", "question": "Which city has Auerbach’s cellar?", "answers": ["Leipzig"]}
    | {"response": "München", "correct": False},
]
CSV = (
    "id,question,answers,response,correct\n"
    'a,Who wrote Les Misérables?,Victor Hugo|Hugo,"Hugo, in 1862.",true\n'
    "b,Which city has Auerbach’s cellar?,Leipzig,München,false\n"
)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated(mark):
    return CSV.replace(",", mark).replace(f"Hugo{mark} in", "Hugo, in")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [row.document() for row in Rows(path, **options)]

    return read


SAVED = {
    "plain.jsonl": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(True)),
    "lines-named.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "list-named.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.txt": separated("\t"),
    "title.csv": "My questions,,,,\nQuestion\n\n" + CSV + ",,,,\n",
    "header-case.csv": CSV.replace("id,question,answers", " ID, Question ,ANSWER"),
    "joined.csv": CSV.replace("\nb,", "\nid,question,answers,response,correct\nb,"),
    "spaced.csv": CSV.replace(",", ", ").replace(",  in", ", in"),
    "total.csv": CSV + "Total,,,,1\n",
    "pasted.csv": f"```csv\n{CSV}```\n",
    "yes-no.csv": CSV.replace("true", "Yes").replace("false", " no"),
    "numbers.csv": CSV.replace("true", "1").replace("false", "0.0"),
    "pandas.csv": CSV.replace("Victor Hugo|Hugo", "\"['Victor Hugo', 'Hugo']\""),
    "answers-by-semicolon.csv": CSV.replace("|", "; "),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(read, name):
    assert read(name, SAVED[name]) == ROWS


FAULTS = [
    ("a.jsonl", LINES + '{"question": "cut', r"a.jsonl:3: this is not valid JSON"),
    ("a.jsonl", LINES + '{"prompt": "?"}', r'a.jsonl:3: there is no "question". .* prompt'),
    ("a.jsonl", LINES + '{"question": "a", "question": "b"}', r':3: the key "question" is given'),
    ("a.jsonl", LINES + "[" * 100_000, r"a.jsonl:3: "),
    ("a.jsonl", '{"question": " "}', r"a.jsonl:1: the question is empty"),
    ("a.json", '[{"question": "?"}, 7]', r"a.json:1: row 2: a row looks like"),
    ("a.jsonl", '{"question": "?", "choices": ["x"], "letter": "B"}', r'letter "B" is none of A'),
    ("a.jsonl", '{"question": "?", "image": "gone.png"}', r":1: there is no image .*gone.png"),
    ("a.jsonl", '{"question": "?", "recording": {"trace": {}}}', r"not a recorded trace"),
    ("a.jsonl", '{"question": "?", "variants": [{"prompt": "?"}]}', r"variants.1.responses"),
    ("a.csv", CSV.replace("false", "maybe"), r'a.csv:3: correct: "maybe" is not a label'),
    ("a.csv", CSV.replace('"', ""), r"a.csv:2: 6 cells under 5 columns"),
    ("a.csv", CSV.replace('."', "."), r"a.csv:2: .*Put quotes"),
    ("a.csv", CSV.replace("id,", "Question,"), r'two columns are named "question"'),
    ("a.csv", "prompt,gold\nWho?,me\n", r'no column is named "question"'),
    ("a.csv", "question,answer,correct\nWho?,me,yes\n", r'a.csv:2: "answer" is ambiguous'),
    ("a.csv", "question\n", r"has no rows"),
    ("a.jsonl", "", r"has no rows"),
    ("a.jsonl", f"```json\n{LINES}```", r"a.jsonl:1: this is not valid JSON"),
    ("a.xlsx", b"PK\x03\x04\x00", r"not text. Save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_names_its_row_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_lone_column_keeps_its_commas(read):
    assert read("a.csv", "Question\nRed, or blue?\n") == [{"id": 1, "question": "Red, or blue?"}]


def test_blank_answers_are_unknown_and_an_empty_list_is_unanswerable(read):
    rows = read("a.csv", "question,answers,unanswerable\nA?,,\nB?,[],\nC?,,yes\n")
    assert [row.get("answers") for row in rows] == [None, [], []]


def test_a_named_encoding_wins(read):
    assert (
        read("a.csv", "question\nКто?".encode("koi8-r"), encoding="koi8-r")[0]["question"] == "Кто?"
    )
    with pytest.raises(InputError, match="is not utf-8"):
        read("a.csv", CSV.encode("cp1252"), encoding="utf-8")


def test_numbers_and_booleans_are_answers_too():
    rows = Rows([{"question": "?", "answers": value} for value in (1912, [1.5, False], "a; b")])
    assert [row.answers for row in rows] == [("1912",), ("1.5", "no"), ("a; b",)]


def test_a_label_without_its_response_is_dropped():
    [row] = Rows([{"question": "?", "correct": True}])
    assert row.correct is None


def test_a_probe_changes_the_question_and_nothing_around_it():
    [row] = Rows([{"question": "Which?", "context": "Who? Which?", "choices": ["Why?", "No"]}])
    request = row.request(Limits())
    assert request.as_probe("What?").prompt == (
        "Context:\nWho? Which?\n\nQuestion: What?\nA. Why?\nB. No\n\n"
        "Answer with the letter of the right option."
    )


@pytest.mark.parametrize(
    ("column", "cell", "answers"),
    [
        ("answers", "['24 months' 'two years']", ["24 months", "two years"]),
        ("answers", "['it\\'s'\n \"a, b\"]", ["it's", "a, b"]),
        ("answers", '["1912", 1913]', ["1912", "1913"]),
        ("answers", "[-1, 1]", ["[-1, 1]"]),
        ("answers", "{1, 2}", ["{1, 2}"]),
        ("answer", "[]", ["[]"]),
        ("expected_output", '["a", "b"]', ['["a", "b"]']),
        ("reference", "Yes; see a|b.\nThen stop.", ["Yes; see a|b.\nThen stop."]),
    ],
)
def test_in_a_cell_a_list_is_a_list_and_text_is_text(read, column, cell, answers):
    quoted = cell.replace('"', '""')
    assert read("a.csv", f'question,{column}\n?,"{quoted}"\n')[0]["answers"] == answers


@pytest.mark.parametrize("text", ["[-1, 1]", "[]", '{"a": 1}'])
def test_a_json_string_is_one_answer(text):
    assert [row.answers for row in Rows([{"question": "?", "answers": text}])] == [(text,)]


@pytest.mark.parametrize("cell", ["['a' 'b' ... 'z']", "['a', 'b"])
def test_a_list_that_was_cut_short_is_refused(read, cell):
    with pytest.raises(InputError, match=r"a\.tsv:2: answers: .*JSON"):
        read("a.tsv", f"question\tanswers\n?\t{cell}\n")


@pytest.mark.parametrize(
    ("context", "passages"),
    [
        ({"wifi": False}, ('{"wifi": false}',)),
        ('{"wifi": false}', ('{"wifi": false}',)),
        ([{"city": "Łódź"}, "Text."], ('{"city": "Łódź"}', "Text.")),
        ('[{"a": 1}, {"a": 2}]', ('[{"a": 1}, {"a": 2}]',)),
        ("[1] A cited passage.", ("[1] A cited passage.",)),
        ("['One.'\n 'Two.']", ("One.", "Two.")),
        ("[]", ()),
    ],
)
def test_data_is_a_passage_too(context, passages):
    assert [row.context for row in Rows([{"question": "?", "context": context}])] == [passages]


@pytest.mark.parametrize("header", [",question,answers,type", ",question,x,type"])
def test_a_cell_that_says_question_makes_no_header(read, header):
    rows = read("a.csv", f"{header}\n0,Who?,me,question\n1,Why?,so,question\n")
    assert [row["question"] for row in rows] == ["Who?", "Why?"]


def test_a_long_cell_is_read_and_an_endless_line_is_refused(read, monkeypatch):
    content = f"question,context\n?,{'a' * 150_000}\n"
    assert read("a.csv", content)[0]["context"] == ["a" * 150_000]
    monkeypatch.setattr(files, "LONGEST_LINE", 100_000)
    with pytest.raises(InputError, match=r"a\.csv:2: the line has over 100,000 characters"):
        read("a.csv", content)


def test_plain_json_names_the_line_and_has_a_limit(read, monkeypatch):
    content = json.dumps({"tags": ["a"], "rows": [{"question": "?"}, {"question": " "}]}, indent=1)
    with pytest.raises(InputError, match=r"a\.json:9: row 2: the question is empty"):
        read("a.json", content)
    monkeypatch.setattr(files, "LARGEST_FILE", 10)
    with pytest.raises(InputError, match="Save it as JSON Lines"):
        read("a.json", content)


@pytest.mark.parametrize("labels", ["VRAI FAUX", "WAHR FALSCH", "Prawda Fałsz", "DOĞRU YANLIŞ"])
def test_a_spreadsheets_own_words_are_labels(read, labels):
    right, wrong = labels.split()
    assert read("a.csv", CSV.replace("true", right).replace("false", wrong)) == ROWS


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [("cp1250", "Dvořák"), ("cp1254", "Ağrı Dağı"), ("cp1251", "Толстой"), ("utf-16", "Oslo")],
)
@pytest.mark.parametrize(
    "text", ["question;answers\nWho?;%s\n", '{"question": "Who?", "answers": "%s"}\n']
)
def test_another_encoding_is_never_guessed_and_is_read_once_named(read, text, encoding, answer):
    saved = (text % answer).encode(encoding)
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8.*--encoding"):
        read("a.txt", saved)
    assert read("a.txt", saved, encoding=encoding)[0]["answers"] == [answer]


def test_an_unknown_encoding_is_named(read):
    with pytest.raises(InputError, match='unknown --encoding "utf-9"'):
        read("a.csv", CSV, encoding="utf-9")
