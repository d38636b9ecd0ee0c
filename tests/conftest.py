import gc
import os
import sys
from uuid import uuid4

import pytest
from hypothesis import settings

from guardrail.cli.app import main
from tests.databases import migrated, start_new_logs_from
from tests.upstream import Upstream

os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "OMP_WAIT_POLICY": "passive",
}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# These get the mark `model`, which a test elsewhere can also carry itself.
NEED_A_MODEL = (
    "tests/adapters/transformers/",
    "tests/adapters/test_gaap.py",
    "tests/adapters/sentence_transformers/test_sentence_transformers.py",
    "tests/server/test_local_model.py",
    "::test_euq_reads_a_local_model_in_every_wrapper",
    "::test_visual_questions",
    "::test_examples_run[detectors.md]",
)
# These create and migrate each log as an application does. The others start from a copy.
MIGRATE = ("tests/audit/", "tests/released/", "tests/cli/", "tests/test_docs.py")

# With torch and Ray imported, a full collection of garbage stops every thread for a second.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests of real models, and one each file, so that nothing loads twice."""
    for item in items:
        if any(place in item.nodeid for place in NEED_A_MODEL):
            item.add_marker("model")
        group = "model" if item.get_closest_marker("model") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def own_audit_log(tmp_path, monkeypatch):
    """Each test has an empty log, and none can reach a real API."""
    monkeypatch.setenv("GUARDRAIL_AUDIT_URL", f"sqlite:///{tmp_path / 'audit.db'}")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)


@pytest.fixture(autouse=True)
def unknown_models():
    """Guards share what they learn of a model by its name and address, and ports are reused."""
    if adapter := sys.modules.get("guardrail.adapters.api_model"):
        adapter._services.clear()


@pytest.fixture(scope="session")
def empty_log(tmp_path_factory):
    return migrated(tmp_path_factory.mktemp("template") / "audit.db")


@pytest.fixture(autouse=True)
def quick_logs(request, empty_log, monkeypatch):
    if not request.node.nodeid.startswith(MIGRATE):
        start_new_logs_from(empty_log, monkeypatch)


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def guardrail(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["guardrail", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def postgres_url():
    """An empty database of the test's own, on the server that .ci/postgres starts.

    Other tests use that server at the same time: disturb this database, never the server.
    """
    if not (server := os.environ.get("GUARDRAIL_TEST_POSTGRES")):
        pytest.skip('no PostgreSQL; to start one, run: eval "$(.ci/postgres start)"')
    import psycopg
    import sqlalchemy

    name = f"test_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield sqlalchemy.make_url(server).set(database=name).render_as_string(hide_password=False)
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def audit_url(request, monkeypatch):
    """Runs a test on both databases. Guards and commands find it in GUARDRAIL_AUDIT_URL."""
    if request.param == "postgres":
        monkeypatch.setenv("GUARDRAIL_AUDIT_URL", request.getfixturevalue("postgres_url"))
    return os.environ["GUARDRAIL_AUDIT_URL"]
