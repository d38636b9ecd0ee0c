"""A small policy that tests vary. Its checker is `words`, so that it calls no judge."""

RULES = [
    {"name": "declined", "when": {"declined": {"above": 0.5}}, "action": "refuse"},
    {"name": "unstable", "when": {"disagreement": {"above": 0.5}}, "action": "abstain"},
]


def policy(probing=None, **keys):
    detector = {"perturber": "reframe", "probes": 4, "checker": "words", **(probing or {})}
    return {"name": "test", "detectors": {"inv_entropy": detector}, "rules": RULES, **keys}


def on_disagreement(action, **rule):
    return [
        {"name": "unstable", "when": {"disagreement": {"above": 0.5}}, "action": action, **rule}
    ]
