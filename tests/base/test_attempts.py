from guardrail.base.attempts import Attempts


def test_address_waits_after_too_many_failures_and_others_do_not(monkeypatch):
    now = 0
    monkeypatch.setattr("time.time", lambda: now)
    attempts = Attempts(most=2)
    attempts.failed("a")
    assert attempts.wait("a") == 0
    now = 20
    attempts.failed("a")
    assert (attempts.wait("a"), attempts.wait("b")) == (40, 0)
    now = 60
    attempts.failed("a")
    assert attempts.wait("a") == 0
