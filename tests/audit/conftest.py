import os

import pytest

from guardrail.audit import AuditLog
from tests.audit.pgbouncer import pooled


@pytest.fixture
def postgres_url(postgres_url, tmp_path_factory):
    if os.environ.get("GUARDRAIL_TEST_PGBOUNCER"):
        with pooled(postgres_url, tmp_path_factory.mktemp("pooler")) as url:
            yield url
    else:
        yield postgres_url


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("GUARDRAIL_AUDIT_KEY", "GUARDRAIL_AUDIT_OLD_KEYS", "GUARDRAIL_WEBHOOK_SECRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def log(audit_url):
    opened = AuditLog(audit_url)
    yield opened
    opened.close()
