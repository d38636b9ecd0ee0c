import asyncio
from contextlib import ExitStack

from guardrail.adapters.openai import OpenAIModel


def test_calls_are_spread_over_clients_that_models_share_and_the_loop_closes(upstream):
    async def borrow():
        first, second = (OpenAIModel(name, base_url=upstream.url) for name in "ab")
        clients = await first._for_this_loop()
        with ExitStack() as calls:
            borrowed = [calls.enter_context(clients.borrow()) for _ in range(40)]
        with (await second._for_this_loop()).borrow() as client:
            assert client is borrowed[0]
        return borrowed, first

    borrowed, _ = asyncio.run(borrow())
    assert [borrowed.count(client) for client in dict.fromkeys(borrowed)] == [16, 16, 8]
    assert all(client.is_closed() for client in borrowed)
