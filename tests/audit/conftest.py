import pytest

from guardrail.audit import AuditLog


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("GUARDRAIL_AUDIT_KEY", "GUARDRAIL_AUDIT_OLD_KEYS", "GUARDRAIL_WEBHOOK_SECRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def log(audit_url):
    opened = AuditLog(audit_url)
    yield opened
    opened.close()
