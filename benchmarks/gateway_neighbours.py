"""What one caller can do to the others, before an upstream that answers in 300 ms.

    python -m benchmarks.gateway_neighbours latency [--seconds 10] [--rounds 2]
    python -m benchmarks.gateway_neighbours memory
    python -m benchmarks.gateway_neighbours retry-after

For latency, five clients ask short questions while a sixth sends a large body once a second.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from PIL import Image

from benchmarks import gateway_rig as rig
from benchmarks.gateway_upstream import question
from guardrail.server.app import MAX_BODY_BYTES
from guardrail.server.parsing import MAX_VALUES, MAX_WIDE_CHARACTERS

CLIENTS, PROBES, DELAY = 5, 5, 0.3
EMOJI = (
    "\N{GRINNING FACE}"  # one of these makes Python take four bytes for each character of a text
)
numbers = count()


def bodies() -> dict[str, tuple[bytes, int]]:
    """Each large body, and the status that it must get."""

    def body(content: object = question(1), **fields: object) -> bytes:
        messages = [{"role": "user", "content": content}]
        return json.dumps({"messages": messages, **fields}, ensure_ascii=False).encode()

    side, file = int((MAX_BODY_BYTES * 0.99 * 3 / 4 / 2 / 3) ** 0.5), io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side**2)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    wide = "x" * (MAX_WIDE_CHARACTERS - 1) + EMOJI
    rest = "x" * (MAX_BODY_BYTES - len(wide) - 200)
    return {
        "two images, at the limit": (
            body([image, image, {"type": "text", "text": f"Who? {EMOJI}"}]),
            200,
        ),
        "one long field, at the limit": (body(vendor="x" * (MAX_BODY_BYTES - 200)), 200),
        "a long field with an emoji, at both limits": (body(vendor=[wide, rest]), 200),
        "32 MB with an emoji": (body(vendor=rest + wide), 413),
        "small values, at the limit": (body(vendor=[0] * (MAX_VALUES - 10)), 200),
        "15 MB of small values": (body(vendor=[[]] * 3_750_000), 413),
        "over the limit": (body(vendor="x" * MAX_BODY_BYTES), 413),
    }


@contextmanager
def gateway(api: rig.Server) -> Iterator[rig.Server]:
    with tempfile.TemporaryDirectory() as folder:
        policy = rig.policy(api, f"sqlite:///{folder}/audit.db", PROBES) | {"deadline_seconds": 30}
        with rig.gateway(Path(folder), policy) as server:
            yield server


async def post(session: aiohttp.ClientSession, server: rig.Server, body: bytes) -> int:
    url, headers = f"{server.url}/chat/completions", {"content-type": "application/json"}
    async with session.post(url, data=io.BytesIO(body), headers=headers) as response:
        await response.read()
        return response.status


async def waits(server: rig.Server, seconds: float, large: tuple[bytes, int] | None) -> list[float]:
    found, end = [], time.monotonic() + seconds

    async def client(session: aiohttp.ClientSession, offset: float) -> None:
        await asyncio.sleep(offset)
        while (began := time.monotonic()) < end:
            await rig.ask(session, server, next(numbers))
            found.append(1000 * (time.monotonic() - began))

    async def neighbour() -> None:
        async with aiohttp.ClientSession() as session:
            while large and time.monotonic() < end:
                assert await post(session, server, large[0]) == large[1]
                await asyncio.sleep(1)

    async with aiohttp.ClientSession() as session:
        clients = (client(session, DELAY * n / CLIENTS) for n in range(CLIENTS))
        await asyncio.gather(neighbour(), *clients)
    return found


def latency(seconds: float, rounds: int) -> None:
    found, cases = defaultdict(list), {"nothing": None, **bodies()}
    with rig.upstream(DELAY) as api, gateway(api) as server:
        asyncio.run(waits(server, 2, None))  # warms up
        for _ in range(rounds):
            for name, large in cases.items():
                found[name] += asyncio.run(waits(server, seconds, large))
    print("| The sixth sends | Requests | Median, ms | p99, ms | Times the usual p99 |")
    print("|---|---|---|---|---|")
    usual = np.percentile(found["nothing"], 99)
    for name, times in found.items():
        middle, p99 = np.percentile(times, [50, 99])
        print(f"| {name} | {len(times)} | {middle:.0f} | {p99:.0f} | {p99 / usual:.2f} |")


def memory() -> None:
    async def growth(server: rig.Server, body: bytes, status: int) -> float:
        async with aiohttp.ClientSession() as session:
            await rig.ask(session, server, 1)
            before = server.resident_mb
            assert await post(session, server, body) == status
            return server.peak_mb - before

    print("| Body | MB | Peak above idle, MB | Times its size |\n|---|---|---|---|")
    with rig.upstream(DELAY) as api:
        for name, (body, status) in bodies().items():
            with gateway(api) as server:
                size, peak = len(body) / 1e6, asyncio.run(growth(server, body, status))
            print(f"| {name} | {size:.1f} | {peak:.0f} | {peak / size:.1f} |")


async def retry_after() -> None:
    calls = 0

    async def busy(_: web.Request) -> web.Response:
        nonlocal calls
        calls += 1
        return web.json_response({"error": {}}, status=429, headers={"retry-after": "60"})

    runner = web.ServerRunner(web.Server(busy))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with gateway(rig.Server(None, f"http://127.0.0.1:{runner.addresses[0][1]}/v1")) as server:
        async with aiohttp.ClientSession() as session:
            for number in range(51):
                with suppress(aiohttp.ClientResponseError):
                    await rig.ask(session, server, number)
                if number == 0:
                    await asyncio.sleep(0.5)  # for those in flight to arrive
                    first = calls
    await runner.cleanup()
    print(f"Upstream calls by 50 requests during a Retry-After of 60 s: {calls - first}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["latency", "memory", "retry-after"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    if given.measure == "latency":
        latency(given.seconds, given.rounds)
    elif given.measure == "memory":
        memory()
    else:
        asyncio.run(retry_after())


if __name__ == "__main__":
    main()
