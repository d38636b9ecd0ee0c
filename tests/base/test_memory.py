import time
from concurrent.futures import ThreadPoolExecutor

from guardrail.base.memory import once, remembered, with_memory


def test_threads_that_come_together_share_one_load():
    @once
    def load(name):
        time.sleep(0.05)
        return object()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load, ["units"] * 8))) == 1


async def test_a_request_keeps_its_results_until_it_ends():
    made = remembered(lambda key: object())

    @with_memory(2)
    async def request():
        return made("a"), made("b"), made("a"), made("b")

    first, _, again, _ = await request()
    assert again is first
    assert made("a") is not first
