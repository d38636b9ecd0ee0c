import sys
import zipfile
from datetime import date

import openpyxl
import pytest

from guardrail import InputError, PolicyError
from guardrail.evaluation.datasets import files
from guardrail.evaluation.datasets.reader import Rows

TABLE = [["Question", "Answers", "Response", "Correct"], ["Who?", "Hugo|V. Hugo", "Hugo", True]]
ROW = {"id": 1, "question": "Who?", "answers": ["Hugo", "V. Hugo"], "response": "Hugo"}
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture
def saved(tmp_path):
    def saved(edit=lambda book: None, **tables):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in tables.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        edit(book)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return saved


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (parts | {SHEET: change(parts[SHEET])}).items():
            archive.writestr(name, content)
    return path


def documents(path, **options):
    return [row.document() for row in Rows(path, **options)]


def test_the_table_is_found_behind_a_cover_a_title_and_a_margin(saved):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    table = [["My questions"], [], *([None, *row] for row in TABLE), [], [None, " "]]
    path = saved(hide, Cover=[["Read me"]], Old=TABLE, Data=table)
    assert documents(path) == [ROW | {"correct": True}]


def test_wrong_dimensions_lose_no_row(saved):
    path = rewritten(saved(Data=TABLE), lambda xml: xml.replace(b'ref="A1:D2"', b'ref="A1"'))
    assert documents(path) == [ROW | {"correct": True}]


def test_of_two_sheets_one_must_be_named(saved):
    path = saved(March=[["question"], ["Why?"]], April=TABLE)
    with pytest.raises(InputError, match=r'March, April\. Choose one, as in --sheet "March"'):
        Rows(path)
    with pytest.raises(InputError, match='Did you mean "April"'):
        Rows(path, sheet="Aprl")
    assert documents(path, sheet="April") == [ROW | {"correct": True}]


@pytest.mark.parametrize(
    ("value", "style", "answers"),
    [
        (1912.0, "General", ("1912",)),
        (0.1 + 0.2, "General", ("0.3",)),
        (0.07, "0%", ("7%",)),
        (1067, "00000", ("01067",)),
        (date(2026, 3, 5), "dd/mm/yyyy", ("2026-03-05",)),
        ("a_x000D_\nb", "@", ("a", "b")),
        ("#N/A", "General", None),
    ],
)
def test_a_cell_is_read_as_it_is_shown(saved, value, style, answers):
    def styled(book):
        book["Data"]["B2"].number_format = style

    [row] = Rows(saved(styled, Data=[["question", "answers"], ["?", value]]))
    assert row.answers == answers


def test_a_fault_names_its_sheet_and_row(saved):
    with pytest.raises(InputError, match=r'a.xlsx\[Data\]:4: correct: "maybe"'):
        Rows(saved(Data=[*TABLE, [], ["Why?", "a", "b", "maybe"]]))


def test_what_unpacks_to_too_much_is_refused_unread(saved, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1_000_000)
    with pytest.raises(InputError, match=r"unpacks to 2,0\d\d,\d+ bytes, over the limit"):
        Rows(rewritten(saved(Data=TABLE), lambda xml: b"not even XML" + b" " * 2_000_000))


LAUGHS = b"".join(b'<!ENTITY e%d "%s">' % (n + 1, b"&e%d;" % n * 10) for n in range(9))


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: xml[:-40],
        lambda xml: xml.replace(b'<row r="2"', b'<row r="2000000000"'),
        lambda xml: b'<!DOCTYPE w [<!ENTITY e0 "ha">%s]>' % LAUGHS + xml.replace(b"Who?", b"&e9;"),
    ],
    ids=["cut short", "a row far away", "entities that multiply"],
)
def test_a_damaged_sheet_is_refused(saved, change, monkeypatch):
    monkeypatch.setattr(files, "_MOST_SHEET_ROWS", 1000)
    with pytest.raises(InputError, match=r"no sound \.xlsx workbook"):
        Rows(rewritten(saved(Data=TABLE), change))


def test_without_the_extra_a_workbook_gets_the_install_command(saved, monkeypatch):
    path = saved(Questions=TABLE)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(PolicyError, match=r"workbook needs openpyxl.*\[eval\]"):
        Rows(path)
