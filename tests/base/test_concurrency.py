import asyncio
import subprocess
import sys
import threading
import time

from guardrail.base.concurrency import in_thread, stop_if_abandoned

UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import asyncio, time, gevent
from guardrail import Guard
from tests.policies import policy

def model(messages):
    time.sleep(0.01)
    return "Paris"

async def own():
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0.02)
    return asyncio.get_running_loop() is loop

guard = Guard(policy(), model=model)
ask = lambda: guard.ask("What is the capital of France?").text

async def ask_inside_a_loop():
    return ask() == "Paris" and await own()

assert asyncio.run(ask_inside_a_loop())
assert ask() == "Paris" and asyncio.run(own())
askers = [gevent.spawn(ask) for _ in range(3)]
assert asyncio.run(own()) and [each.get() for each in askers] == ["Paris"] * 3
assert asyncio.run(guard.aask("What is the capital of France?")).text == "Paris"
"""


def test_applications_own_loop_works_beside_the_guards_under_gevent():
    done = subprocess.run(
        [sys.executable, "-c", UNDER_GEVENT], capture_output=True, text=True, timeout=180
    )
    assert (done.returncode, done.stderr) == (0, "")


async def test_abandoned_work_stops_at_its_next_step():
    began, ended = threading.Event(), threading.Event()

    def work():
        try:
            while True:
                stop_if_abandoned()
                began.set()
                time.sleep(0.001)
        finally:
            ended.set()

    task = asyncio.create_task(in_thread(work))
    assert await in_thread(began.wait, 60) and not ended.is_set()
    task.cancel()
    assert await in_thread(ended.wait, 60)
