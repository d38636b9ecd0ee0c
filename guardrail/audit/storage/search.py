"""Full-text search: FTS5 on SQLite, and a tsvector under GIN on PostgreSQL.

Each decision has one row of terms, whose key sorts by time. The index therefore gives matches in
the order of the list, and a page costs the same however many more there are.

Both databases get the same terms. A term is a word without its case and accents, or a facet: an
underscore and a short digest of a value that a filter can ask for. With facets, one index serves
any combination of filters.
"""

from __future__ import annotations

import re
import time
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from guardrail.audit.storage.content import is_blob, message_of
from guardrail.audit.storage.database import Database
from guardrail.audit.storage.schema import INDEXED, decisions, search
from guardrail.text.words import HIRAGANA, KATAKANA, UNSPACED

LAST_KEY = 2**63 - 1
_LONGEST_WORD = 40
_MOST_BYTES = 900_000
"""The limit on the size of one decision's distinct words. PostgreSQL allows a megabyte."""
_JOINED = rf"{UNSPACED}{HIRAGANA}{KATAKANA}\uac00-\ud7a3"
"""Scripts in which spaces do not set words apart."""
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_TOKEN = re.compile(rf"([{_JOINED}]+)|((?:[^\W_{_JOINED}]|[{_MARKS}])+)(\*?)|(\S)")
_ACCENT_OR_SIGN = re.compile(r"[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]|[^a-z0-9\x80-\U0010ffff]")


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SEQ_BITS = 20
_FIRST_WINDOW = 1000
_MERGED_PAGES = 1000
_MOST_COMPLETIONS = 32
_INSERT = {
    "sqlite": search.insert().values(words=sa.bindparam("terms")),
    "postgresql": search.insert().values(
        words=sa.func.array_to_tsvector(sa.func.string_to_array(sa.bindparam("terms"), " "))
    ),
}
_DELETE = search.delete().where(search.c.rowid == sa.bindparam("key"))


def of_texts(body: Mapping[str, Any]) -> list[str]:
    """The terms of a stored body's drafts and last user message. Digests have none."""
    if body.get("store") != "text":
        return []
    terms = list(filter(None, dict.fromkeys(_terms(" ".join(_texts(body))))))
    if len(" ".join(terms).encode()) + len(terms) + 1 < _MOST_BYTES:
        return terms
    size = 0
    return [term for term in terms if (size := size + len(term.encode()) + 2) < _MOST_BYTES]


def of_row(row: Mapping[str, Any], links: Iterable[str] = ()) -> list[str]:
    """The terms of a decision's columns, and of its links to a user and to tags."""
    columns = [facet(name, row[name]) for name in INDEXED if row.get(name) is not None]
    return [of_id(row["id"]), *columns, *(facet("link", d) for d in links if not is_blob(d))]


def of_query(text: str) -> list[str]:
    """The terms that a search needs. One that ends in * is the start of a term."""
    words: list[str] = []
    signs = []
    for run, word, star, sign in _TOKEN.findall(text):
        if run:
            words += _pairs(run) or [run]
        elif plain := _plain(word):
            words.append(plain + star)
        elif sign:
            signs.append(facet("sign", sign))
    return list(dict.fromkeys(words or signs))


def of_id(decision_id: str) -> str:
    return f"_id{_plain(decision_id)}"


def facet(name: str, value: object) -> str:
    """Return the term for a filter's value. Terms can collide, so queries also test the value."""
    return f"_{zlib.crc32(f'{name}={value}'.encode(errors='replace')):08x}"


def key(created_at: datetime, seq: int = 0) -> int:
    """Return an index key that sorts by millisecond, and then by row number."""
    ms = (created_at - _EPOCH) // timedelta(milliseconds=1)
    return min(max(ms << _SEQ_BITS | seq % 2**_SEQ_BITS, 0), LAST_KEY)


def add(
    connection: sa.Connection, decisions: Iterable[tuple[Mapping[str, Any], Sequence[str]]]
) -> None:
    """Index these rows, each under its terms."""
    new = [
        {"rowid": key(row["created_at"], row["seq"]), "seq": row["seq"], "terms": " ".join(terms)}
        for row, terms in decisions
    ]
    if new:  # FTS5 starts another segment whenever the keys go down
        connection.execute(_INSERT[connection.dialect.name], sorted(new, key=lambda r: r["rowid"]))


def remove(connection: sa.Connection, decisions: Iterable[Mapping[str, Any]]) -> None:
    if keys := sorted(key(row["created_at"], row["seq"]) for row in decisions):
        connection.execute(_DELETE, [{"key": each} for each in keys])


def matching(
    options: Sequence[Sequence[str]], connection: sa.Connection | None, *, is_sqlite: bool
) -> sa.ColumnElement[bool]:
    """Match rows with all the terms of any option. Terms have no quotes, so cannot inject."""
    whole, start, both, either = (
        ('"{}"', '"{}"*', " AND ", " OR ") if is_sqlite else ("'{}'", "'{}':*", " & ", " | ")
    )

    def spelt(term: str) -> str:
        if not term.endswith("*"):
            return whole.format(term)
        known = _completions(connection, term[:-1]) if connection and is_sqlite else []
        return f"({either.join(map(whole.format, known))})" if known else start.format(term[:-1])

    query = either.join(f"({both.join(map(spelt, terms))})" for terms in options)
    if is_sqlite:
        return sa.literal_column(search.name).bool_op("MATCH")(query)
    return search.c.words.bool_op("@@")(sa.cast(query, postgresql.TSQUERY))


def _completions(connection: sa.Connection, start: str) -> list[str]:
    """The terms in SQLite's index that start like this, or none if there are many.

    FTS5 reads every match of a prefix before it returns the first, so whole terms are faster.
    """
    if start.startswith(mark := of_id("")):  # ids have an ordinary index, which is faster
        least = start.removeprefix(mark)
        ids = sa.select(decisions.c.id).where(decisions.c.id.between(least, f"{least}g"))
        known = [*map(of_id, connection.scalars(ids.limit(_MOST_COMPLETIONS + 1)))]
        return known if len(known) <= _MOST_COMPLETIONS else []
    connection.exec_driver_sql(
        "CREATE VIRTUAL TABLE IF NOT EXISTS temp.guardrail_terms"
        f" USING fts5vocab(main, {search.name}, instance)"
    )
    following = sa.text("SELECT term FROM temp.guardrail_terms WHERE term >= :least LIMIT 1")
    found: list[str] = []
    while len(found) <= _MOST_COMPLETIONS:
        term = connection.scalar(following, {"least": f"{found[-1]} " if found else start})
        if not (term and term.startswith(start)):
            return found
        found.append(term)
    return []


def windows(connection: sa.Connection, low: int, high: int) -> Iterator[tuple[int, int]]:
    """Cut a range of keys into pieces that grow eightfold from its high end, for PostgreSQL.

    GIN gives all matches at once, unsorted. Within a window that is cheap for a common word, and
    a rare one soon reaches the wide windows.
    """
    if connection.dialect.name == "sqlite":
        yield low, high
        return
    keys = sa.select(search.c.rowid).where(search.c.rowid.between(low, high))
    latest = keys.order_by(search.c.rowid.desc()).limit(_FIRST_WINDOW).subquery().c.rowid
    oldest, newest, count = connection.execute(
        sa.select(sa.func.min(latest), sa.func.max(latest), sa.func.count())
    ).one()
    if count == _FIRST_WINDOW:
        for growth in (1, 8, 64):
            if (edge := newest - (newest - oldest) * growth) > low:
                yield edge, high
                high = edge - 1
    yield low, high


def purge(database: Database) -> None:
    """Rewrite SQLite's index, which keeps a removed row's words until its segments are merged."""
    merge = f"INSERT INTO {search.name} ({search.name}, rank) VALUES ('merge', ?)"
    pages = -_MERGED_PAGES  # a negative number starts a merge of all segments
    while database.is_sqlite:
        with database.writing() as connection:
            before = connection.scalar(sa.select(sa.func.total_changes()))
            connection.exec_driver_sql(merge, (pages,))
            written = connection.scalar(sa.select(sa.func.total_changes() - before))
        if (written or 0) < _MERGED_PAGES:
            return
        pages = _MERGED_PAGES
        time.sleep(0.11)  # a blocked writer retries every 100 ms, so let it in


def _texts(body: Mapping[str, Any]) -> Iterator[str]:
    for evidence in (body.get("escalation"), body):
        for name in ("draft", "mended", "doubted_call"):
            if draft := evidence and evidence.get(name):
                yield draft["text" if name == "draft" else "draft"]
                yield from (f"{call['name']} {call['arguments']}" for call in draft["tool_calls"])
    yield body["question"]
    yield message_of(body)


def _terms(text: str) -> Iterator[str]:
    signs: set[str] = set()
    for piece in dict.fromkeys(text.split()):
        word = piece[:-1] if piece[-1] in signs else piece
        if word.isascii() and word.isalnum():  # most are, and need no pattern
            yield word[:_LONGEST_WORD].lower()
            continue
        for run, word, _, sign in _TOKEN.findall(piece):
            if run:
                yield from (*run, *_pairs(run))
            elif word:
                yield _plain(word)
            elif sign not in signs:
                signs.add(sign)
                yield facet("sign", sign)


def _pairs(run: str) -> list[str]:
    return list(map("".join, pairwise(run)))


def _plain(word: str) -> str:
    word = word[:_LONGEST_WORD]
    if word.isascii() and word.isalnum():
        return word.lower()
    return _ACCENT_OR_SIGN.sub("", unicodedata.normalize("NFKD", word).casefold())
