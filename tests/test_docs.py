"""The manual's examples work.

A page's blocks run in order, in one namespace and an empty folder, against a loopback API that
answers "George Eliot". A block whose title names a file (```yaml title="policy.yaml") is written
there, and every yaml block with `detectors:` at its top level must load. A python block with the
title "fragment" needs something that the page does not have, and is only compiled. A block with the
title "output" is exactly what the block before it prints.
"""

import re
import shlex
import sys
import types
from importlib import import_module
from pathlib import Path

import pytest
import typer

from guardrail import Policy
from guardrail.cli.app import app
from tests.released.surface import MODULES

ROOT = Path(__file__).parents[1]
each_page = pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)


def blocks(page):
    return re.findall(r'(?ms)^```(\w+)(?: title="(\S+)")?\n(.*?)^```$', page.read_text())


@each_page
def test_examples_run(page, upstream, tmp_path, monkeypatch, capsys):
    upstream.reply = lambda body: "George Eliot"
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for language, name, code in blocks(page):
        if "." in name:
            Path(name).write_text(code)
        if language == "yaml" and re.search(r"^detectors:", code, re.MULTILINE):
            Path("block.yaml").write_text(code)
            assert Policy.load("block.yaml").signals
        elif name == "output":
            assert capsys.readouterr().out == code
        elif language == "python":
            capsys.readouterr()
            compiled = compile(code, str(page), "exec")
            if not name:
                exec(compiled, vars(module))


def test_first_example_needs_no_key_and_mends_a_wrong_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (_, _, example), (_, _, output), *_ = blocks(ROOT / "README.md")
    names = {}
    exec(example, names)
    assert capsys.readouterr().out == output
    assert (names["decision"].action, names["decision"].checked) == ("revise", True)


@each_page
def test_commands_and_flags_exist(page):
    shell = "\n".join(code for language, _, code in blocks(page) if language in ("sh", "console"))
    for line in re.findall(r"(?m)^(?:\$ |\w+=\S+ )*guardrail (.*)", shell.replace("\\\n", " ")):
        arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and not arguments[0].startswith("-"):
            command = command.commands[arguments.pop(0)]
        known = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        assert {word for word in arguments if word.startswith("--")} <= known | {"--help"}, line


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("module", MODULES)
def test_reference_has_every_public_name_with_a_docstring(module):
    assert f"::: {module}" in (ROOT / "docs/reference/python.md").read_text()
    found = import_module(module)
    public = [getattr(found, name) for name in MODULES[module] or found.__all__]
    defined = filter(callable, public)  # a constant's docstring is not kept at run time
    assert [each for each in defined if not vars(each).get("__doc__", each.__doc__)] == []
