from tests.server.running import policy, write

MODEL = {
    "provider": "transformers",
    "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "device": "cpu",
    "params": {"max_tokens": 8},
}


def test_local_model_is_served_with_euq(serve, tmp_path):
    document = policy(model=MODEL, detectors={"euq": {}}, rules=[], deadline_seconds=300)
    gateway = serve(write(tmp_path / "p.yaml", document))
    reply = gateway.chat(temperature=0).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["guardrail"]["calls"] == 1 and 0 <= reply["guardrail"]["signals"]["conflict"] <= 1
    assert reply["usage"]["completion_tokens"] > 0
    assert gateway.chat(temperature="hot").status_code == 400
    source = {"type": "text", "media_type": "text/plain", "data": "The capital of France is Paris."}
    blocks = [{"type": "document", "source": source}, {"type": "text", "text": "Which capital?"}]
    reply = gateway.message(
        messages=[{"role": "user", "content": blocks}], max_tokens=12, temperature=0
    )
    assert "Paris" in reply.json()["content"][0]["text"]
