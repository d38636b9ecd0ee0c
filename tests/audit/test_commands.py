import csv
import json

import pytest

from guardrail.audit import AuditLog
from guardrail.testing import confident, guessing
from tests.audit.analytics.test_monitoring import above, traffic
from tests.audit.traffic import QUESTION, escalating, guard, sql
from tests.policies import policy


def reported(result):
    status, out, _ = result
    assert status == 0
    return json.loads(out)


def test_list_and_show_give_the_outcome_and_the_evidence(guardrail, audit_url):
    guard().ask(QUESTION)
    decision = guard(guessing("Jane Austen")).ask(QUESTION, user="ann", tags={"app": "desk"})

    listed = reported(guardrail("audit", "list", "--tag", "app=desk", "--since", "1h", "--json"))
    _, shown, _ = guardrail("audit", "show", decision.id[:12])

    assert [summary["id"] for summary in listed] == [decision.id]
    for expected in ("abstain", "unstable", "disagreement", "Jane Austen", "Marigold", "app=desk"):
        assert expected in shown
    assert reported(guardrail("audit", "show", decision.id, "--json"))["draft"] == "Jane Austen"


def test_stored_text_cannot_steer_the_terminal(guardrail, tmp_path):
    hostile = "[bold]x\x1b[2J\x9b\u202e"
    asking = escalating(hostile, name=hostile)
    decision = asking.ask(f"What is {hostile}?", user=hostile, tags={"app": hostile})
    asking.audit.label(decision.id, True, reviewer=hostile, note=hostile)
    (tmp_path / "new.yaml").write_text(json.dumps(policy()))

    for command in (
        "audit list",
        f"audit show {decision.id}",
        "audit stats --by tag:app",
        "audit export",
        "review list",
        "policy replay new.yaml",
        f"review resolve {decision.id} approve",
    ):
        status, out, _ = guardrail(*command.split())
        assert (status, "[bold]x" in out) == (0, True), command
        assert not set(out) & set("\x1b\x9b\u202e"), command


def test_a_draft_is_reviewed_once(guardrail, audit_url):
    decision = escalating().ask(QUESTION)
    assert reported(guardrail("review", "list", "--json"))[0]["draft"] == "Jane Austen"

    resolve = ("review", "resolve", decision.id, "correct", "--text", "Eliot", "--reviewer", "kim")

    assert reported(guardrail(*resolve, "--json"))["text"] == "Eliot"
    status, _, error = guardrail(*resolve)
    assert (status, "already corrected by kim" in error) == (2, True)
    assert guardrail("review", "label", decision.id, "right")[0] == 0
    assert reported(guardrail("review", "deliver", "--json"))["pending"] == 0
    assert AuditLog().get(decision.id).correct is True


def test_verify_passes_after_erase_and_prune_and_fails_on_a_change(guardrail, audit_url):
    ids = [guard().ask(QUESTION, user=user).id for user in ("ann", "ann", "bob")]
    head = reported(guardrail("audit", "verify", "--json"))["head"]

    assert reported(guardrail("audit", "erase", "--user", "ann", "--json")) == {"erased": 2}
    assert guardrail("audit", "prune", "--older-than", "30d")[1] == "Pruned 0 decisions.\n"
    assert guardrail("audit", "verify", "--head", head)[0] == 0

    sql("UPDATE guardrail_decisions SET action = 'refuse' WHERE seq = 3")
    status, out, _ = guardrail("audit", "verify")
    assert status == 1
    assert f"row 3 (decision {ids[2]}) was changed" in out


def test_stats_can_fail_on_drift_and_replay_reports_by_action(guardrail, tmp_path):
    traffic(AuditLog(), [0.9] * 30)
    (tmp_path / "new.yaml").write_text(json.dumps(policy(rules=above(0.5, "warn"))))

    status, out, _ = guardrail("audit", "stats", "--by", "day", "--fail-on-drift")

    assert (status, "ALARM" in out, "at most 1%" in out) == (1, True, True)
    assert reported(guardrail("audit", "stats", "--json"))["total"]["decisions"] == 30
    assert "abstain → warn: 30" in guardrail("policy", "replay", "new.yaml")[1]


def test_export_writes_a_whole_file_or_leaves_the_old_one(guardrail, tmp_path):
    guard(confident("Grüße")).ask(QUESTION)
    out = tmp_path / "out.csv"

    assert guardrail("audit", "export", "--out", str(out))[0] == 0
    assert guardrail("audit", "export", "--out", str(out), "--format", "xlsx")[0] == 2
    assert guardrail("audit", "export", "--out", "audit.db")[0] == 2

    assert out.stat().st_mode & 0o777 == 0o600
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")
    (row,) = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    assert row["draft"] == "Grüße"
    assert AuditLog().verify().rows == 1


def test_the_log_is_the_urls_else_the_environments_else_the_policys(
    guardrail, monkeypatch, tmp_path
):
    settings = policy(audit={"url": "sqlite:///own.db"})
    (tmp_path / "own.yaml").write_text(json.dumps(settings))
    shared = guard(**settings).ask(QUESTION).id
    assert shared[:12] in guardrail("audit", "list", "-p", "own.yaml")[1]

    monkeypatch.delenv("GUARDRAIL_AUDIT_URL")
    own = guard(**settings).ask(QUESTION).id

    assert own[:12] in guardrail("audit", "list", "-p", "own.yaml")[1]
    assert (
        shared[:12]
        in guardrail("audit", "list", "-p", "own.yaml", "--url", "sqlite:///audit.db")[1]
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("audit list --url sqlite:///typo.db", 2, "no audit log at"),
        ("audit verify --url sqlite:///notes.txt", 1, "not a database"),
        ("audit list --since yesterday", 2, "such as 30m"),
        ("audit list --action alow", 2, 'mean "allow"'),
        ("audit list --limit -1", 2, "a page holds"),
        ("audit show 0000", 2, "no decision"),
        ("audit stats --false-alarm-rate 5", 2, "between 0 and 1"),
        ("audit erase", 2, "either"),
        ("audit prune --older-than 90", 2, "such as 30m"),
        ("review list --kind spot", 2, "unknown kind"),
    ],
)
def test_a_mistake_gets_a_message(guardrail, tmp_path, command, status, message):
    guard().ask(QUESTION)
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)

    result = guardrail(*command.split())

    assert (result[0], result[1], message in result[2]) == (status, "", True)
    assert not (tmp_path / "typo.db").exists()
