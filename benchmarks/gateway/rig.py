"""Servers in processes of their own on loopback, and concurrent clients for them. Linux only."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from ruamel.yaml import YAML

from benchmarks.gateway.upstream import question

ROOT = Path(__file__).parents[2]
GUARDRAIL = (sys.executable, "-c", "from guardrail.cli.app import main; main()")
# A benchmark must never use the keys, or write to the log, of whoever runs it.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("GUARDRAIL_", "OPENAI_"))}


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    url: str

    @property
    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    @property
    def resident_mb(self) -> float:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6

    @property
    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@contextmanager
def started(*command: object) -> Iterator[Server]:
    """Run a command, with a free port in place of "PORT", and wait until it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [str(port if word == "PORT" else word) for word in command]
    with subprocess.Popen(
        arguments, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.DEVNULL
    ) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(arguments)} did not start")
                time.sleep(0.05)
            yield Server(process, f"http://127.0.0.1:{port}/v1")
        finally:
            process.terminate()


def upstream(delay: float = 0, pause: float = 0):
    return started(sys.executable, "-m", "benchmarks.gateway.upstream", "PORT", delay, pause)


def passthrough(api: Server, probes: int, way: str):
    module = "benchmarks.gateway.passthrough"
    return started(sys.executable, "-m", module, "PORT", api.url, probes, way)


def gateway(folder: Path, document: dict):
    path = folder / "policy.yaml"
    if not path.exists():  # replicas share it
        path.write_text(json.dumps(document))
    return started(*GUARDRAIL, "serve", "--policy", path, "--port", "PORT")


def policy(api: Server, audit_url: str, probes: int, perturber: str = "reframe") -> dict:
    """Its checker is `words`, so that it calls no judge."""
    return {
        "name": "bench",
        "model": {"provider": "openai", "name": "mock", "base_url": api.url},
        "detectors": {
            "inv_entropy": {"perturber": perturber, "probes": probes, "checker": "words"}
        },
        "rules": [{"when": {"disagreement": {"above": 0.5}}, "action": "abstain"}],
        "deadline_seconds": 120,
        "audit": {"url": audit_url},
    }


def rag(api: Server, audit_url: str) -> dict:
    """The preset, with the mock API as its model and its judge."""
    preset = YAML(typ="safe").load(ROOT / "policies" / "rag.yaml")
    preset["model"] |= {"name": "mock", "base_url": api.url}
    return preset | {"audit": {"url": audit_url}}


async def ask(session: aiohttp.ClientSession, server: Server, number: int) -> dict:
    body = {"model": "bench", "messages": [{"role": "user", "content": question(number)}]}
    async with session.post(f"{server.url}/chat/completions", json=body) as response:
        response.raise_for_status()
        return await response.json()


async def respond(session: aiohttp.ClientSession, server: Server, number: int) -> dict:
    body = {"model": "bench", "input": question(number)}
    async with session.post(f"{server.url}/responses", json=body) as response:
        response.raise_for_status()
        return await response.json()


async def message(session: aiohttp.ClientSession, server: Server, number: int) -> dict:
    turns = [{"role": "user", "content": question(number)}]
    body = {"model": "bench", "max_tokens": 1024, "messages": turns}
    async with session.post(f"{server.url}/messages", json=body) as response:
        response.raise_for_status()
        return await response.json()


def load(
    send: Callable[[aiohttp.ClientSession, int], Awaitable[None]],
    numbers: Iterable[int],
    clients: int,
) -> None:
    """Each client sends its next request as soon as its last one is answered."""
    waiting = iter(numbers)

    async def client() -> None:
        async with aiohttp.ClientSession() as session:
            for number in waiting:
                await send(session, number)

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
