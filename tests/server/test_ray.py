"""What is handed to Ray. ``python -m benchmarks ray`` runs it on a cluster."""

import pytest

from guardrail import InputError, PolicyError
from guardrail.adapters import ray
from tests.server.running import policy, write


def test_arguments_from_the_command_line_become_replicas_that_each_build_a_gateway(
    tmp_path, upstream, monkeypatch
):
    builders, ingress = [], ray.serve.ingress
    monkeypatch.setattr(ray.serve, "ingress", lambda b: builders.append(b) or ingress(b))
    path = write(tmp_path / "p.yaml", policy(upstream, deadline_seconds=100))
    built = ray.application({"policy": str(path), "replicas": "2", "gpus": "0.5"})
    deployment = built._bound_deployment
    assert (deployment.name, deployment.num_replicas) == ("gateway", 2)
    assert deployment.ray_actor_options == {"num_cpus": 1, "num_gpus": 0.5}
    assert deployment._deployment_config.graceful_shutdown_timeout_s > 100
    assert "/v1/chat/completions" in [route.path for route in builders[0]().routes]


def test_mistakes_show_before_any_replica_starts():
    with pytest.raises(InputError, match='Did you mean "replicas"'):
        ray.application({"policy": "openai", "replica": 2})
    with pytest.raises(InputError, match='"policy" is missing'):
        ray.application({})
    with pytest.raises(PolicyError, match=r"absent\.yaml"):
        ray.application({"policy": ["openai", "absent.yaml"]})
