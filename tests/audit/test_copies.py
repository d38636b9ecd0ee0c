import copy
import pickle

import pytest

from guardrail import PolicyError
from guardrail.audit import AuditLog
from tests.audit.traffic import commit, record


def test_a_copy_writes_to_the_same_chain(audit_url):
    log = AuditLog(key="a key for the chain")

    for twin in (log, pickle.loads(pickle.dumps(log)), copy.deepcopy(log)):
        commit(twin, [record()])

    assert (log.verify().ok, len(log.list())) == (True, 3)


def test_a_pickle_holds_no_secret_from_the_environment(monkeypatch):
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", "postgresql://app:hunter2@127.0.0.1:9/audit")
    monkeypatch.setenv("GUARDRAIL_AUDIT_KEY", "hunter2 for the chain")

    pickled = pickle.dumps(AuditLog())

    assert b"hunter2" not in pickled
    assert repr(pickle.loads(pickled)) == repr(AuditLog())
    monkeypatch.delenv("GUARDRAIL_AUDIT_URL")
    with pytest.raises(PolicyError, match="GUARDRAIL_AUDIT_URL"):
        pickle.loads(pickled)
