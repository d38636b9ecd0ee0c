"""Refit the weights that the `words` checker ships with.

    python -m benchmarks.word_weights DATA/production/ragtruth_*.jsonl

Rows need `context`, `response` and `spans`. This rewrites guardrail/detectors/checkers/words.json.
"""

import json
import sys
from pathlib import Path

from guardrail.detectors import checkers
from guardrail.detectors.checkers.weights import Example, Weights, fit
from guardrail.detectors.checkers.words import example_of
from guardrail.evaluation.reader import Rows
from guardrail.evaluation.rows import Row
from guardrail.policy.settings import Limits


def example(row: Row) -> Example:
    return example_of(row.request(Limits()), row.response, row.correct, row.document().get("spans"))


def main() -> None:
    examples = [example(row) for path in sys.argv[1:] for row in Rows(path)]
    if not examples:
        sys.exit(__doc__)
    text = json.dumps(fit(examples, Weights()).model_dump(), indent=2)
    (Path(checkers.__file__).parent / "words.json").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
