"""Rows that say where a response is wrong, what came before it, and which belong together."""

import pytest

from guardrail import InputError
from guardrail.evaluation.datasets.reader import Rows
from guardrail.evaluation.datasets.rows import Marked
from guardrail.policy.settings import Limits

ROW = {"question": "What does it cost?", "response": "Nine euros. Tea is free."}
HISTORY = [{"role": "user", "content": "I have room 4."}, {"role": "assistant", "content": "Good."}]


def read(**fields):
    [row] = Rows([ROW | fields])
    return row


@pytest.mark.parametrize(
    ("spans", "removed", "is_wrong", "right_text"),
    [
        ([(11, 24)], [(12, 24)], False, 10),
        ([(19, 23)], [(12, 24)], False, 10),
        ([(5, 15)], [(12, 24)], True, 4),
        ([(0, 4), (19, 23)], [(12, 24)], True, 6),
        ([(12, 24)], [], True, 10),
        ([], [(12, 24)], True, 0),
    ],
)
def test_a_draft_is_wrong_while_any_of_its_spans_is_left(spans, removed, is_wrong, right_text):
    marked = Marked(ROW["response"], False, spans)
    assert (marked.is_wrong(removed), marked.right_text(removed)) == (is_wrong, right_text)


def test_the_numeral_of_a_step_that_was_cut_is_not_wrong_text():
    marked = Marked("1. Stir.\n2. Boil.\n3. Eat.", False, [(3, 17)])
    assert not marked.is_wrong([(3, 8), (12, 17)])
    assert marked.is_wrong([(3, 8)])


@pytest.mark.parametrize(
    "spans", [[[12, 24]], "[[12, 24]]", "[(12, 24)]", [{"start": 12, "end": 24.0, "text": "Tea"}]]
)
def test_spans_are_read_and_are_a_label(spans):
    assert (read(spans=spans).spans, read(spans=spans).correct) == (((12, 24),), False)


def test_no_spans_mean_right_unless_the_row_says_otherwise():
    assert [read(spans=[]).correct, read(spans=[], correct=False).correct] == [True, False]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"spans": [12, 24]}, "spans: 12 is not a span"),
        ({"spans": "12-24"}, "write a list of"),
        *(({"spans": [bad]}, "is not a span") for bad in ([9, 3], [-1, 3], [1.5, 3], [True, 3])),
        ({"spans": [[12, 99]]}, "ends after the response's 24 characters"),
        ({"spans": [[4, 5]]}, "only white space"),
        ({"spans": [[0, 4]], "response": None}, "no response"),
        ({"spans": [[0, 4]], "correct": True}, "marked correct"),
        ({"history": "Hello"}, "history: write a list of messages"),
        ({"history": [{"role": "bot", "content": "Hi"}]}, "history: message 1"),
    ],
)
def test_a_fault_names_its_row(fields, cause):
    with pytest.raises(InputError, match=f"^row 2: .*{cause}"):
        Rows([ROW, ROW | fields])


def test_offsets_in_a_table_count_the_spaces_before_a_response(tmp_path):
    (tmp_path / "rows.csv").write_text('question,response,spans\nWho?, Ann did.,"[[1, 4]]"\n')
    [row] = Rows(tmp_path / "rows.csv")
    assert row.response[slice(*row.spans[0])] == "Ann"


def test_history_is_shown_and_is_a_source_beside_the_context():
    request = read(system="Be brief.", history=HISTORY, context=["It is 9."]).request(Limits())
    assert list(request.messages[1:3]) == HISTORY
    assert request.passages == ("It is 9.",)
    assert [(each.speaker, each.text) for each in request.sources[:3]] == [
        ("passage 1", "It is 9."),
        ("instructions", "Be brief."),
        ("user", "I have room 4."),
    ]


def test_an_empty_context_leaves_nothing_to_check_against():
    assert read(system="Be brief.", context=[]).request(Limits()).passages == ()
    assert read(system="Be brief.").request(Limits()).passages == ("Be brief.",)


@pytest.mark.parametrize(("sources", "units"), [(10, 10), (2, 1)])
def test_a_handful_of_sources_are_data_sets(sources, units):
    rows = Rows([ROW | {"source": number % sources} for number in range(20)])
    assert len({rows.source_of(row) for row in rows}) == units
    assert bool(rows.notes) == (units == 1)
