"""What a prompt or an answer ten times longer costs a whole decision, audit commit included.

    python -m benchmarks.length

The model is scripted, so all the time and memory are the guard's own.
"""

import json
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable

from guardrail import Guard
from guardrail.testing import ScriptedModel

ROUNDS = 5
QUESTION = "Who wrote Middlemarch?"
RANDOM = random.Random(0)
VOCABULARY = ["".join(RANDOM.choices("aeioubcdfgklmnprst", k=7)) for _ in range(5000)]


def prose(words: int) -> str:
    """Fresh sentences of ten words each, so that no cache helps."""
    sentences = (" ".join(RANDOM.choices(VOCABULARY, k=10)) for _ in range(words // 10))
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)


def fields(words: int) -> str:
    return json.dumps({f"field{n}": prose(10) for n in range(words // 10)})


# For a number of words: the prompt, and the draft followed by the probes' answers.
CASES: dict[str, Callable[[int], tuple[str, list[str]]]] = {
    "prompt": lambda words: (f"{prose(words)}\n\n{QUESTION}", ["George Eliot"]),
    "answer in prose": lambda words: (QUESTION, [prose(words) for _ in range(6)]),
    "answer in JSON": lambda words: (QUESTION, [fields(words) for _ in range(6)]),
}


def cost(guard: Guard, prompt: str, answers: list[str], *, memory: bool) -> float:
    guard = guard.using(ScriptedModel(answers[0], answers[1:]))
    if memory:
        tracemalloc.start()
    start = time.process_time()
    assert guard.ask(prompt).checked
    result = tracemalloc.get_traced_memory()[1] if memory else time.process_time() - start
    tracemalloc.stop()
    return result


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        policy = {"detectors": {"inv_entropy": {"perturber": "reframe", "checker": "words"}}}
        guard = Guard(policy, audit=f"sqlite:///{folder}/audit.db")
        cost(guard, QUESTION, ["Warming up"], memory=False)
        for name, case in CASES.items():
            sizes = (2000, 20_000) if name == "prompt" else (200, 2000)
            rounds = [[cost(guard, *case(n), memory=False) for n in sizes] for _ in range(ROUNDS)]
            short, long = (statistics.median(times) for times in zip(*rounds, strict=True))
            small, large = (cost(guard, *case(n), memory=True) for n in sizes)
            print(
                f"{name}, {sizes[0]:,} to {sizes[1]:,} words: CPU {short * 1000:.0f} to "
                f"{long * 1000:.0f} ms ({long / short:.1f} times), memory {large / small:.1f} times"
            )


if __name__ == "__main__":
    main()
