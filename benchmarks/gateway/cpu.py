"""The gateway's CPU for a decision under the preset rag, against a pass-through's for the request.

    python -m benchmarks gateway-cpu [--requests 300] [--rounds 5] [--clients 20]

Each request has 22 KB of passages, and no two are alike. The upstream drafts five sentences at
once, and as the judge it doubts one of them in every fourth answer. The sides take turns.
"""

import argparse
import random
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.gateway import rig
from benchmarks.gateway.upstream import MADE_UP, PEOPLE, RECITE, question

PASSAGES, CHARACTERS = 10, 22_000
FORMS = ("system prompt", "guardrail.context")
SENTENCES = (
    "Bridge {n} over the river was designed by {who}, and it opened to traffic in {year}.",
    "Each of its two towers is {few} metres high, and stands on a pier of {many:,} tonnes.",
    "About {many:,} people cross it every day, most of them on their way to work in {place}.",
    "The council of {place} paid for the work, which took {few} months longer than was planned.",
    "In {year}, {who} reported that the bearings were worn and should be replaced before winter.",
    "Lorries of more than {few} tonnes must take the ring road, unless they deliver to {place}.",
)


def sentence(draw: random.Random, template: str) -> str:
    place = "".join(draw.choices(["al", "bor", "den", "ford", "ing", "mar", "ton", "wick"], k=3))
    n, few, many = draw.randrange(10**6), draw.randrange(2, 99), draw.randrange(1000, 99_000)
    who, year = draw.choice(PEOPLE), draw.randrange(1800, 2020)
    return template.format(n=n, few=few, many=many, who=who, year=year, place=place.title())


def bodies(number: int, form: str) -> tuple[dict, dict]:
    """A request for the gateway, and for a pass-through the same with its passages in place."""
    draw, passages = random.Random(number), [""] * PASSAGES
    for index in range(PASSAGES):
        while len(passages[index]) < CHARACTERS / PASSAGES - 40:
            passages[index] += sentence(draw, draw.choice(SENTENCES)) + " "
    answer = [f"{said}." for said in passages[0].split(". ")[:5]]
    if number % 4 == 0:
        answer[-1] = MADE_UP
    told, shown = f"{RECITE}{' '.join(answer)}\n", "\n\n".join(passages)

    def body(system: str, user: str) -> dict:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return {"model": "rag", "messages": messages}

    if form == "system prompt":
        return (body(told + shown, question(number)),) * 2
    named = body(told, question(number)) | {"guardrail": {"context": passages}}
    return named, body(told, f"{shown}\n\n{question(number)}")


def cpu_ms(server: rig.Server, requests: dict[int, dict], clients: int) -> float:
    async def send(session, number):
        url = f"{server.url}/chat/completions"
        async with session.post(url, json=requests[number]) as response:
            response.raise_for_status()
            decision = (await response.json()).get("guardrail")
        if decision:  # a failed check is less work
            expected = "allow" if number % 4 else "trim", 2
            assert (decision["action"], decision["calls"]) == expected, decision

    before = server.cpu_seconds
    rig.load(send, requests, clients)
    return 1000 * (server.cpu_seconds - before) / len(requests)


def compare(sides: dict[str, rig.Server], requests: int, rounds: int, clients: int) -> None:
    print("| Passages in | Server | CPU ms a request | Gateway's, times that |\n|---|---|---|---|")
    numbers = count()
    for form in FORMS:
        found = {name: [] for name in sides}
        for _ in range(rounds + 1):
            pairs = {(n := next(numbers)): bodies(n, form) for _ in range(requests)}
            for name, server in sides.items():
                own = {n: pair[name != "gateway"] for n, pair in pairs.items()}
                found[name].append(cpu_ms(server, own, clients))
        medians = {name: median(times[1:]) for name, times in found.items()}  # the first warms up
        for name, ms in medians.items():
            print(f"| {form} | {name} | {ms:.2f} | {medians['gateway'] / ms:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=20)
    given = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        api = stack.enter_context(rig.upstream())
        policy = rig.rag(api, f"sqlite:///{folder}/audit.db")
        sides = {"gateway": stack.enter_context(rig.gateway(folder, policy))}
        for way in ("sdk", "adapter"):
            sides[f"pass-through, {way}"] = stack.enter_context(rig.passthrough(api, 0, way))
        compare(sides, **vars(given))
