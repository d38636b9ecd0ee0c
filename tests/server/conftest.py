import pytest

from tests.server.running import Running


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("GUARDRAIL_API_KEYS", raising=False)
    monkeypatch.delenv("GUARDRAIL_ADMIN_KEY", raising=False)


@pytest.fixture
def serve():
    """Starts gateways, as ``create_app`` makes them, on loopback."""
    started = []

    def start(*policies, **limits):
        started.append(Running(*policies, **limits))
        return started[-1]

    yield start
    for gateway in started:
        gateway.stop()
