"""What a process leaves in the log when it ends with work pending."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from guardrail.audit import AuditLog

PROGRAM = """
import asyncio, os, sys, time
from guardrail import Guard, Measurement
from guardrail.testing import ScriptedModel

class Slow:
    signals = ("doubt",)

    async def measure(self, inquiry):
        await asyncio.sleep(0.3)
        await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)  # as a probe's client does
        return Measurement({{"doubt": 0}})

monitor = Guard({{"detectors": {{"slow": Slow()}}, "mode": "monitor"}}, model=ScriptedModel("Oslo"))

async def ask_and_wait(seconds):
    await monitor.aask("Who won?")
    print("served", flush=True)
    await asyncio.sleep(seconds)

{}
"""


@contextmanager
def served(code):
    command = [sys.executable, "-c", PROGRAM.format(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"served\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def checked():
    return [entry.decision.checked for entry in AuditLog().entries()]


def test_pending_checks_finish_at_exit_and_a_forked_child_leaves_them_alone():
    code = """
monitor.ask("Who won?")
asyncio.new_event_loop().run_until_complete(monitor.aask("Who won?"))
asyncio.run(ask_and_wait(0))
if hasattr(os, "fork") and not os.fork():
    sys.exit(monitor.pending)
assert not hasattr(os, "fork") or os.wait()[1] == 0
"""
    with served(code) as process:
        assert process.wait(30) == 0
    assert checked() == [True] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signals to catch")
def test_pending_checks_finish_on_sigterm():
    with served('monitor.ask("Who won?"); asyncio.run(ask_and_wait(60))') as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert checked() == [True] * 2


def test_after_a_kill_in_mid_stream_the_chain_verifies_and_the_rows_are_unfinished():
    code = """
model = ScriptedModel("It is red. It is" + " very" * 999, pause=0.05)
by_sentence = Guard({"detectors": {"slow": Slow()}, "stream": "sentences"}, model=model)
streams = [guard.stream("What colour?") for guard in (monitor.using(model), by_sentence)]
assert list(map(next, streams)) == ["It", "It is red."]
print("served", flush=True)
time.sleep(60)
"""
    with served(code):
        pass
    log = AuditLog()
    assert log.verify().ok
    assert [(e.unfinished, e.question) for e in log.entries()] == [(True, "What colour?")] * 2
