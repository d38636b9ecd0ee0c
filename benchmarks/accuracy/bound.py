"""Does the live bound hold for someone who looks after every label, and what does it take?

    python -m benchmarks bound

A run fails if the bound is ever at or below the true error within its first 1,000 labels.
"""

import numpy as np

from guardrail.uncertainty.betting import labels_to_show, rules_out

CONFIDENCE, LABELS, RUNS = 0.9, 1000, 20_000


def failed_runs(error):
    most_wrong, wrong = [], -1  # for each number of labels, the most that bound it too low
    for n in range(1, LABELS + 1):
        wrong += rules_out(error, wrong + 1, n, CONFIDENCE)
        most_wrong.append(wrong)
    runs = (np.random.default_rng(1).random((RUNS, LABELS)) < error).cumsum(axis=1)
    return (runs <= most_wrong).any(axis=1).mean()


def main():
    for error in (0.01, 0.02, 0.05, 0.1, 0.2, 0.4):
        print(f"true error {error:.0%}: {failed_runs(error):.1%} of {RUNS:,} runs fail")
    for target in (0.1, 0.05, 0.02, 0.01):
        none, some = (labels_to_show(target, rate, CONFIDENCE) for rate in (0, target / 2))
        print(f"labels to show {target:.0%}: {none} if none is wrong, {some} at half that rate")


if __name__ == "__main__":
    main()
