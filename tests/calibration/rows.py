"""A made-up model that is wrong about as often as its answers are unsteady."""

import numpy as np

from tests.policies import policy

RISKY = {"name": "risky", "when": {"risk": {"above": "certified"}}, "action": "abstain"}
NAMES = ("Quartz", "Marigold", "Lantern", "Walnut", "Harbour", "Falcon", "Velvet", "Juniper")


def certifying(path="unwritten.json", **keys):
    return policy({"probes": 5}, **{"rules": [RISKY], "calibration": str(path), **keys})


def recorded(count, seed=0, *, labelled=True):
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        doubt = random.choice([0.02, 0.5, 0.95], p=[0.55, 0.15, 0.3])
        variants = [
            {
                "prompt": f"{opening} thing {number}?",
                "responses": [str(random.choice(NAMES)) if random.random() < doubt else "Eliot"],
            }
            for opening in ("Name who wrote", "Who penned", "Whose is", "By whom is", "Who signed")
        ]
        row = {"id": number, "question": f"Who wrote thing {number}?", "response": "Eliot"}
        label = {"correct": bool(random.random() > doubt)} if labelled else {}
        rows.append({**row, **label, "variants": variants, "model": "scripted"})
    return rows
