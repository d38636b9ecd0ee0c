"""How long the command and the import take to start, against `import openai`.

python -m benchmarks.startup
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 7
COMMANDS = {
    "import openai": [sys.executable, "-c", "import openai"],
    "import guardrail": [sys.executable, "-c", "import guardrail"],
    "guardrail --help": [str(Path(sys.executable).with_name("guardrail")), "--help"],
    "from guardrail import Guard": [sys.executable, "-c", "from guardrail import Guard"],
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name:30}{median * 1000:6.0f} ms {median / medians[0]:6.2f} times")


if __name__ == "__main__":
    main()
