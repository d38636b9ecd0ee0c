"""Labels from a file, and by keyboard on the command line."""

import csv
import io
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from guardrail import InputError
from guardrail.audit import AuditLog, NewLabel
from tests.audit.traffic import commit, judged, record
from tests.policies import policy


@pytest.fixture
def ids():
    like = judged(policy(review={"spot_check": 1}))
    return commit(AuditLog(), [record(like) for _ in range(4)])


def labels(ids):
    return [AuditLog().get(one).correct for one in ids]


def applied(guardrail, text, name="labels.csv"):
    Path(name).write_text(text, "utf-8")
    return guardrail("review", "label", "--file", name, "--reviewer", "kim")


@pytest.mark.parametrize(
    "text",
    [
        "id,label,note\n{0},right,\n{1},wrong,Grüße\n{2},,\n{0},right,\n",
        "\ufeffMy labels\r\n\r\nID;Correct;Note\r\n{0:.8};WAHR;\r\n {1} ;no;Grüße\r\n;;\r\n",
        "id,label,note\n{0},Right.,\n{1},ｗｒｏｎｇ,Grüße\n",
        '{{"id": "{0}", "correct": true}}\n{{"id": "{1}", "correct": false, "note": "Grüße"}}\n',
    ],
)
def test_a_file_of_labels_takes_one_command(guardrail, ids, text):
    status, out, _ = applied(guardrail, text.format(*ids))

    assert (status, out, labels(ids)) == (
        0,
        "Labelled 1 as right and 1 as wrong.\n",
        [True, False, None, None],
    )
    label = AuditLog().get(ids[1]).label
    assert (label.reviewer, label.note, AuditLog().verify().ok) == ("kim", "Grüße", True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("zzzzzz,right", 'no decision "zzzzzz"'),
        (",right", 'no decision ""'),
        ("{1},maybe", '"maybe" is not a label'),
        ("{0},wrong", "another label"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(guardrail, ids, line, cause):
    status, _, said = applied(guardrail, f"id,label\n{ids[0]},right\n{line.format(*ids)}\n")

    assert (status, "labels.csv:3: " in said, cause in said) == (2, True, True)
    assert labels(ids) == [None] * 4


def test_labels_are_stored_all_or_none(ids):
    with pytest.raises(InputError):
        AuditLog().label_all([NewLabel(ids[0], True), NewLabel(ids[1], "yes")])

    assert (labels(ids), len(AuditLog().queue())) == ([None] * 4, 4)


def test_an_export_needs_a_column_of_its_own_as_it_holds_users_feedback(guardrail, ids):
    AuditLog().feedback(ids[0], True)
    exported = guardrail("audit", "export", "--format", "csv")[1]
    assert 'add a column named "label"' in applied(guardrail, exported)[2]

    rows = zip(csv.reader(exported.splitlines()), ["label", "", "wrong", "", ""], strict=True)
    csv.writer(filled := io.StringIO()).writerows([*row, label] for row, label in rows)

    assert applied(guardrail, filled.getvalue())[1] == "Labelled 0 as right and 1 as wrong.\n"


def test_the_keyboard_goes_to_the_spot_checks_that_count(guardrail, ids, monkeypatch):
    like = judged(policy(review={"spot_check": 1}, on_error="refuse"))
    old = record(like, created_at=datetime.now(UTC) - timedelta(days=9))
    earlier, erased, counting = commit(log := AuditLog(), [old, record(like), record(like)])
    log.erase(erased)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\ny\n"))

    out = guardrail("review", "label", "--since", "7d")[1]

    assert labels([*ids, earlier, erased, counting]) == [None] * 6 + [True]
    assert "Spot checks left: 0" in out


def test_each_spot_check_is_one_question_and_one_key(guardrail, ids, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n?\ns\nN\n"))

    AuditLog().claim("someone who has the console open")
    status, out, _ = guardrail("review", "label")

    assert (status, labels(ids)) == (0, [True, None, False, None])
    assert "Who wrote Middlemarch?" in out and "George Eliot" in out and "disagreement" not in out
    assert "labelled wrong: 1 of 2. Skipped, and counted as wrong until labelled: 1." in out
