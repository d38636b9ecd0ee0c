"""The Ray Serve application answers on a two-replica cluster that lives on loopback.

    python -m benchmarks ray [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each replica loads the model and runs EUQ. The exit status is 1 unless both replicas answered, and
every answer was checked and has its row in the audit log that they share.

Ray Serve's replicas open a port on every interface, whatever they are told. So the cluster runs in
a network namespace that has only loopback, which takes Linux with `unshare` and `ip`.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gateway import rig
from guardrail.audit import AuditLog

COUNTRIES = ("France", "Japan", "Italy", "Egypt", "Palau", "Bhutan", "Peru", "Tuvalu")


@contextmanager
def cluster(folder: Path, policy: Path) -> Iterator[str]:
    """Ray asks cloud metadata services where it runs, even with usage statistics off, unless its
    home folder has a cluster's configuration. So it gets a home folder with an empty one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for variable in os.environ.keys() - rig.ENVIRONMENT.keys():
        del os.environ[variable]
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ |= {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    }
    import ray
    from ray import serve

    from guardrail.adapters.ray import application

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(application({"policy": str(policy), "replicas": 2}))
        yield f"http://127.0.0.1:{port}"
    finally:
        serve.shutdown()
        ray.shutdown()


def decisions_by_replica(url: str) -> list[int]:
    """Each scrape reaches one replica, which is known by the time of its first count."""
    counts = {}
    for _ in range(40):
        families = text_string_to_metric_families(httpx2.get(f"{url}/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        replica = min((s.value for s in samples if s.name.endswith("_created")), default=0)
        counts[replica] = int(
            sum(s.value for s in samples if s.name == "guardrail_decisions_total")
        )
    return list(counts.values())


def trial(model: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        path, audit_url = Path(name, "policy.yaml"), f"sqlite:///{name}/audit.db"
        policy = {
            "model": {"provider": "transformers", "name": model, "params": {"max_tokens": 8}},
            "detectors": {"euq": {}},
            "rules": [{"when": {"conflict": {"above": 0.9}}, "action": "warn"}],
            "deadline_seconds": 120,
            "audit": {"url": audit_url},
        }
        path.write_text(json.dumps(policy))
        with cluster(Path(name), path) as url, ThreadPoolExecutor(len(COUNTRIES)) as pool:
            create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

            def ask(country):
                messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
                return create(model="policy", messages=messages).guardrail

            decisions = list(pool.map(ask, COUNTRIES * 2))
            counts = decisions_by_replica(url)
        for country, decision in zip(COUNTRIES, decisions, strict=False):
            print(f"{country}: {decision['text']!r} {decision['reason']}")
        rows = {entry.decision.id for entry in AuditLog(audit_url).entries()}
    checked = {decision["id"] for decision in decisions if decision["checked"]}
    print(f"answers by replica: {counts}; rows: {len(rows)}")
    return len(counts) == 2 and all(counts) and rows == checked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.isolated:
        raise SystemExit(not trial(given.model))
    snapshot_download(given.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"']
    again = [sys.executable, "-m", "benchmarks", "ray", "--isolated", "--model", given.model]
    os.execvpe("unshare", [*isolate, "sh", *again], os.environ | {"HF_HUB_OFFLINE": "1"})
