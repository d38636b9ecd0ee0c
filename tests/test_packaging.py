"""The built wheel is whole, and works away from the source tree."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("guardrail", "adapters", "migrations", "policies")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_wheel_holds_every_source_file(unpacked):
    for name in FOLDERS:
        installed = unpacked / "guardrail" / name.removeprefix("guardrail")
        files = (p for p in (ROOT / name).rglob("*") if p.is_file() and p.suffix != ".pyc")
        assert [p for p in files if not (installed / p.relative_to(ROOT / name)).exists()] == []


@pytest.fixture
def base_install(unpacked, tmp_path):
    """Runs the wheel's command with every extra's packages made unimportable."""
    extras = [
        "torch",
        "transformers",
        "sentence_transformers",
        "sklearn",
        "scipy",
        "fastapi",
        "langchain",
        "nltk",
        "textblob",
        "openpyxl",
        "matplotlib",
    ]
    program = f"import sys; sys.modules |= dict.fromkeys({extras}); " + (
        "from guardrail.cli.app import main; main()"
    )
    # -S keeps the editable install of the source tree out of the way.
    path = os.pathsep.join([str(unpacked), sysconfig.get_path("purelib")])
    return lambda *args: subprocess.run(
        [sys.executable, "-S", "-c", program, *args],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def test_base_install_guards_an_api_model(base_install, upstream):
    run = base_install("ask", "Where?", "--policy", "openai", "--base-url", upstream.url, "--json")
    assert json.loads(run.stdout)["text"] == "Paris"
    assert base_install("audit", "verify").returncode == 0


@pytest.mark.parametrize(
    "args, extra",
    [
        (("ask", "Why?", "--policy", "local-text"), "local"),
        (("serve", "--policy", "openai"), "server"),
    ],
)
def test_missing_extra_gives_the_install_command(base_install, args, extra):
    run = base_install(*args)
    assert (run.returncode, "Traceback" in run.stderr) == (2, False)
    assert f'pip install "uncertainty-guardrail[{extra}]"' in run.stderr
