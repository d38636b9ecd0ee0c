from contextlib import ExitStack

from guardrail.adapters.openai.clients import Clients


async def test_calls_in_flight_are_spread_over_clients_and_return_to_the_first(upstream):
    clients = Clients("key", upstream.url)
    with ExitStack() as calls:
        borrowed = [calls.enter_context(clients.borrow()) for _ in range(40)]
    assert [borrowed.count(client) for client in dict.fromkeys(borrowed)] == [16, 16, 8]
    with clients.borrow() as client:
        assert client is borrowed[0]
    await clients.close()
    assert all(client.is_closed() for client in borrowed)
