"""`make` explains a machine on which it cannot set up `.venv`. Shell scripts stand in for tools."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HALF_A_VENV = 'test "$1" = -c && exit; mkdir -p .venv/bin && touch .venv/bin/python'


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def run(target, **scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        command, path = ["make", "PYTHON=./python", target], {"PATH": os.environ["PATH"]}
        return subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)

    return run


def test_half_made_venv_is_finished_once_python_can(make, tmp_path):
    failed = make(".venv/bin/uv", python=f"{HALF_A_VENV}; exit 1")
    assert failed.returncode and "install python3-venv" in failed.stderr
    again = make(
        ".venv/bin/uv", python=f"{HALF_A_VENV}; cp pip .venv/bin", pip="touch .venv/bin/uv"
    )
    assert (again.returncode, (tmp_path / ".venv/bin/uv").exists()) == (0, True)


def test_missing_wheel_of_torch_is_explained(make):
    pip = 'case "$*" in *torch) exit 1; esac; touch .venv/bin/uv'
    failed = make("demo", python=f"{HALF_A_VENV}; cp pip .venv/bin", pip=pip)
    assert failed.returncode and "Python 3.15" in failed.stderr
