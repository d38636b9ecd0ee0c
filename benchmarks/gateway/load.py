"""The gateway under 100 concurrent clients, before an upstream that answers at once.

    python -m benchmarks gateway-load throughput [--requests 500] [--rounds 5] [--probes 5]
    python -m benchmarks gateway-load protocols [--requests 500] [--rounds 5] [--probes 5]
    python -m benchmarks gateway-load processes [--requests 500] [--rounds 5] [--audit-url URL]
    python -m benchmarks gateway-load memory [--requests 20000] [--probes 1]

The sides take turns. Requests per second of the server's own CPU time change little with other work
on the machine; requests per second on the clock need a quiet one.

`processes` serves the preset rag, with a mock judge and 22 KB of passages, from one gateway and
from two. The clients take the two in turn, as a load balancer would.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.gateway import cpu, rig

CLIENTS = 100


def drive(server: rig.Server, numbers: range, ask=rig.ask) -> tuple[float, float]:
    """Requests per second on the clock, and per second of the server's CPU."""

    async def send(session, number):
        reply = await ask(session, server, number)
        assert reply.get("guardrail", {"checked": True})["checked"], "a failed check is less work"

    clock, spent = time.perf_counter(), server.cpu_seconds
    rig.load(send, numbers, CLIENTS)
    return len(numbers) / (time.perf_counter() - clock), len(numbers) / (server.cpu_seconds - spent)


def throughput(sides: dict[str, rig.Server], requests: int, rounds: int) -> None:
    rates = {name: [] for name in sides}
    for turn in range(rounds + 1):
        for name, server in sides.items():
            rate = drive(server, range(turn * requests, (turn + 1) * requests))
            if turn:  # the first warms up
                rates[name].append(rate)
    print("| Server | Requests/s | Gateway's share | Requests per CPU second | Gateway's share |")
    print("|---|---|---|---|---|")
    ours = [median(column) for column in zip(*rates["gateway"], strict=True)]
    for name, found in rates.items():
        medians = map(median, zip(*found, strict=True))
        cells = (f"{rate:.0f} | {own / rate:.2f}" for rate, own in zip(medians, ours, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


def protocols(server: rig.Server, requests: int, rounds: int) -> None:
    routes = {
        "/v1/chat/completions": rig.ask,
        "/v1/responses": rig.respond,
        "/v1/messages": rig.message,
    }
    rates, starts = {route: [] for route in routes}, count(step=requests)
    drive(server, range(next(starts), next(starts)))  # warms up
    for turn in range(rounds):
        for route, ask in sorted(routes.items(), reverse=bool(turn % 2)):
            start = next(starts)
            rates[route].append(drive(server, range(start, start + requests), ask))
    compare("Route", rates)


def processes(servers: list[rig.Server], requests: int, rounds: int) -> None:
    rates, numbers = {1: [], 2: []}, count()

    def measure(used: list[rig.Server]) -> tuple[float, float]:
        bodies = {(n := next(numbers)): cpu.bodies(n, cpu.FORMS[0])[0] for _ in range(requests)}

        async def send(session, number):
            url = f"{used[number % len(used)].url}/chat/completions"
            async with session.post(url, json=bodies[number]) as response:
                decision = (await response.json())["guardrail"]
            assert decision["checked"], "a failed check is less work"

        clock, spent = time.perf_counter(), sum(each.cpu_seconds for each in used)
        rig.load(send, bodies, CLIENTS)
        spent = sum(each.cpu_seconds for each in used) - spent
        return requests / (time.perf_counter() - clock), requests / spent

    measure(servers)  # warms up
    for _ in range(rounds):
        for size, found in rates.items():
            found.append(measure(servers[:size]))
    compare("Processes", rates)


def compare(heading: str, rates: dict[object, list[tuple[float, float]]]) -> None:
    """Print each side's medians, and its ratio to the first side in the same round."""
    print(f"| {heading} | Requests/s | Times the first (range) | CPU ms a request |")
    print("|---|---|---|---|")
    first = next(iter(rates.values()))
    for name, found in rates.items():
        on_clock, by_cpu = map(median, zip(*found, strict=True))
        ratios = [own[0] / other[0] for own, other in zip(found, first, strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {on_clock:.0f} | {spread} | {1000 / by_cpu:.1f} |")


def memory(server: rig.Server, requests: int) -> None:
    print("| Requests | Resident MB |\n|---|---|")
    step = requests // 10
    for done in range(step, requests + 1, step):
        drive(server, range(done - step, done))
        print(f"| {done:,} | {server.resident_mb:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["throughput", "protocols", "processes", "memory"])
    parser.add_argument("--requests", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--probes", type=int)
    parser.add_argument("--audit-url", help="a database that may be written to; by default SQLite")
    given = parser.parse_args()
    probes = given.probes or (1 if given.measure == "memory" else 5)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        api = stack.enter_context(rig.upstream())
        audit_url = given.audit_url or f"sqlite:///{folder}/audit.db"
        if given.measure == "processes":
            both = [stack.enter_context(rig.gateway(folder, rig.rag(api, audit_url))) for _ in "ab"]
            return processes(both, given.requests or 500, given.rounds)
        policy = rig.policy(api, audit_url, probes)
        sides = {"gateway": stack.enter_context(rig.gateway(folder, policy))}
        if given.measure == "memory":
            return memory(sides["gateway"], given.requests or 20_000)
        if given.measure == "protocols":
            return protocols(sides["gateway"], given.requests or 500, given.rounds)
        for way in ("sdk", "adapter"):
            sides[f"pass-through, {way}"] = stack.enter_context(rig.passthrough(api, probes, way))
        return throughput(sides, given.requests or 500, given.rounds)
