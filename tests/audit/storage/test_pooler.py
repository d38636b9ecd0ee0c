"""To run all of this folder behind PgBouncer, set GUARDRAIL_TEST_PGBOUNCER=1."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from guardrail.audit import AuditLog, Filter
from tests.audit.pgbouncer import pooled
from tests.audit.traffic import commit, record

LEFT_BEHIND = """
SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
    AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone')
UNION SELECT name FROM pg_prepared_statements
"""


def test_logs_share_a_poolers_connections_and_leave_nothing_on_them(postgres_url, tmp_path):
    def work(log):
        for _ in range(7):  # the driver would prepare a statement on its sixth use
            (one,) = commit(log, [record(user="u1")])
            log.label(one, True)

    with pooled(postgres_url, tmp_path) as url:
        logs = [AuditLog(url) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, logs))

        log = logs[0]
        assert (len(log.list(Filter(search="eliot"))), log.stats()[0].decisions) == (28, 28)
        assert (log.erase(user="u1"), log.verify().ok) == (28, True)
        with psycopg.connect(url, autocommit=True) as neighbour:
            assert [neighbour.execute(LEFT_BEHIND).fetchall() for _ in range(3)] == [[]] * 3
