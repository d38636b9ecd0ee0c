import asyncio
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from PIL import Image
from typer.testing import CliRunner

from guardrail import Answer, InputError, ModelError
from guardrail.cli.app import app
from guardrail.evaluation import evaluate
from guardrail.testing import ScriptedModel, confident
from tests.policies import policy
from tests.upstream import completion

LIVE = [{"id": n, "question": f"Where is lake {n}?", "answers": ["Peru"]} for n in range(12)]


def recorded(number, correct, steady, **fields):
    reply = "Lima" if steady else "Cusco"
    variants = [{"prompt": f"Name {word} city.", "responses": [reply]} for word in "abcd"]
    row = {"id": number, "question": f"Which is city {number}?", "response": "Lima"}
    return row | {"correct": correct, "variants": variants, **fields}


# Four right and one wrong answer are steady; one right and four wrong are not.
RECORDED = [recorded(n, n < 5, n < 4 or n == 5, group=f"g{n % 2}") for n in range(10)]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def drafts(model):
    return [request.prompt for request in model.requests if request.purpose == "draft"]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_the_figures_are_those_of_the_actions(mode, tmp_path):
    found = evaluate(RECORDED, policy(mode=mode))
    overall = found.overall
    assert overall.actions == {"allow": 5, "abstain": 5}
    assert (overall.coverage.value, overall.error_allowed.value) == (0.5, 0.2)
    assert (overall.error_unguarded.value, overall.calls.value) == (0.5, 5)
    signal = overall.signals["disagreement"]
    assert signal.auroc.value == pytest.approx(0.8)
    assert signal.auroc_gain["answer_length"].value == pytest.approx(0.3)
    assert [group.error_allowed.value for group in found.groups.values()] == [0, 1 / 3]
    assert overall.signals["token_entropy"].auroc is None
    assert not (tmp_path / "audit.db").exists()


def test_a_group_is_one_however_it_is_typed():
    spellings = ("Café", " café ", "CAFE\u0301.", " ")
    rows = [recorded(n, True, True, group=group) for n, group in enumerate(spellings)]
    assert {name: m.rows for name, m in evaluate(rows, policy()).groups.items()} == {"Café": 3}


def test_rows_without_labels_still_give_coverage(tmp_path):
    rows = [{"question": "Where?"}]
    overall = evaluate(rows, policy(), model=confident("Peru"), report=tmp_path / "r.html").overall
    assert (overall.coverage.value, overall.labelled, overall.error_allowed) == (1, 0, None)


def test_rows_run_side_by_side_within_the_limit_and_come_out_in_order(tmp_path):
    class Gate(ScriptedModel):
        running = most = 0
        full = asyncio.Event()

        async def generate(self, request):
            if request.purpose == "draft":
                self.running += 1
                self.most = max(self.most, self.running)
                if self.running == 3:
                    self.full.set()
                await self.full.wait()
                await asyncio.sleep(0.05 * ("lake 0" in request.prompt))
                self.running -= 1
            return Answer("Peru")

    model, out = Gate(""), tmp_path / "out.jsonl"
    evaluate(LIVE, policy(), model=model, out=out, concurrency=3)
    assert model.most == 3
    assert [row["id"] for row in lines(out)] == list(range(12))


def test_an_interrupted_run_resumes_without_paying_twice(tmp_path):
    out, model = tmp_path / "out.jsonl", confident("Peru")
    evaluate(LIVE, policy(), model=confident("Peru"), out=out, limit=6)
    out.write_bytes(out.read_bytes()[:-40])
    evaluate(LIVE, policy(), model=model, out=out)
    assert sorted(drafts(model)) == sorted(row["question"] for row in LIVE[5:])
    assert [row["id"] for row in lines(out)] == list(range(12))


def test_new_rules_or_answers_apply_to_saved_rows_and_none_is_lost(tmp_path):
    out, model = tmp_path / "out.jsonl", confident("Peru")
    evaluate(LIVE[:3], policy(), model=confident("Peru"), out=out)
    evaluate([LIVE[2] | {"answers": ["Chile"]}], policy(default="warn"), model=model, out=out)
    assert not model.requests
    assert [(row["id"], row["action"], row["correct"]) for row in lines(out)] == [
        (2, "warn", False),
        (0, "allow", True),
        (1, "allow", True),
    ]


def test_rows_that_repeat_are_separate_observations(tmp_path):
    out, model = tmp_path / "out.jsonl", confident("Peru")
    for _ in range(2):
        evaluate(LIVE[:1] * 2, policy(), model=model, out=out)
    assert len(drafts(model)) == len(lines(out)) == 2


def test_an_outage_stops_the_run_and_its_rows_are_tried_again(tmp_path):
    out, down = tmp_path / "out.jsonl", ScriptedModel(ModelError("down"))
    with pytest.raises(ModelError, match="down"):
        evaluate(LIVE, policy(), model=down, out=out, concurrency=1)
    assert len(drafts(down)) < 8
    assert evaluate(LIVE, policy(), model=confident("Peru"), out=out).overall.failed == 0
    assert len(lines(out)) == 12


def test_nothing_of_value_is_overwritten(tmp_path):
    data, paid, notes = (tmp_path / name for name in ("data.jsonl", "paid.jsonl", "notes"))
    data.write_text(json.dumps(LIVE[0]))
    notes.write_text("my notes")
    evaluate(data, policy(), model=confident("Peru"), out=paid)
    before = [path.read_bytes() for path in (data, paid, notes)]
    for target in ({"out": data}, {"out": paid}, {"out": notes}, {"report": data}):
        with pytest.raises(InputError, match="Choose another"):
            evaluate(data, policy({"probes": 2}), model=confident("Peru"), **target)
    assert [path.read_bytes() for path in (data, paid, notes)] == before


def test_files_that_hold_drafts_are_for_their_owner_alone(tmp_path):
    out, report = tmp_path / "out.jsonl", tmp_path / "report.html"
    modes = set()
    report.touch(mode=0o644)
    evaluate(
        RECORDED,
        policy(),
        out=out,
        report=report,
        progress=lambda *_: modes.add(out.stat().st_mode),
    )
    assert {mode & 0o777 for mode in (*modes, out.stat().st_mode, report.stat().st_mode)} == {0o600}


def test_a_fault_in_the_last_row_is_found_before_any_call():
    model = confident("Peru")
    with pytest.raises(InputError, match="row 13"):
        evaluate([*LIVE, {"question": " "}], policy(), model=model)
    assert not model.requests


def test_tsu_needs_no_labels_and_can_be_rescored(tmp_path):
    class Heated(ScriptedModel):
        async def generate(self, request):
            replies = {0.3: "Lake Titicaca Peru", 0.7: "Lake Titicaca", 1.4: "Atlantis"}
            heats = request.purpose == "probe" and " 0" in request.prompt
            return Answer(replies[request.params["temperature"] if heats else 0.3])

    rows, out = [{"question": row["question"]} for row in LIVE[:2]], tmp_path / "out.jsonl"
    live = evaluate(rows, policy(), model=Heated(""), temperatures=[0.3, 0.7, 1.4], out=out)
    assert live.overall.tsu["disagreement"].value == 0.5
    assert evaluate(out, policy(), temperatures=[0.3, 0.7, 1.4]).overall == live.overall
    for data, temperatures in ((out, [0.3, 1]), (RECORDED, [0.3, 0.7]), (out, [0.7, 0.3])):
        with pytest.raises(InputError, match="temperature"):
            evaluate(data, policy(), temperatures=temperatures)


def test_the_report_is_one_file_in_which_text_stays_text(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    markup = '<script src="x"></script>$\\frac$'
    miss = recorded(10, False, True, question=markup, group=markup, image=str(tmp_path / "a.png"))
    evaluate([*RECORDED, miss], policy(name=markup), report=tmp_path / "report.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert {source.partition(";")[0] for source in sources} == {
        "data:image/svg+xml",
        "data:image/jpeg",
    }
    assert {markup, "ROC", "Risk against coverage", "Worst misses", "Name a city."} <= set(texts)


def test_the_command_runs_live_and_gets_the_entropy_baseline(tmp_path, upstream):
    reply = completion("Peru")
    candidates = [{"token": token, "logprob": -0.6931471805599453} for token in ("Peru", "Chile")]
    reply.body["choices"][0]["logprobs"] = {
        "content": [candidates[0] | {"top_logprobs": candidates}]
    }
    upstream.reply = lambda body: reply if body.get("logprobs") else "Peru"
    data, settings, out = tmp_path / "data.csv", tmp_path / "policy.yaml", tmp_path / "out.jsonl"
    data.write_text(
        "Question;Answer;Group\nWhere is Lima?;Peru;[bold]\x1b[2J\nAnd Quito?;Ecuador;\n"
    )
    settings.write_text(json.dumps(policy(model=upstream.model)))
    command = ["eval", str(data), "--policy", str(settings), "--out", str(out)]
    printed = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert printed["overall"]["error_allowed"]["value"] == 0.5
    assert lines(out)[0]["signals"]["token_entropy"] == pytest.approx(0.693, abs=1e-3)
    table = CliRunner().invoke(app, command).stdout
    assert "[bold]\\x1b[2J" in table and "AUROC" in table
    assert len(upstream.requests) == 10


def test_the_judge_is_asked_at_the_policys_address(tmp_path, upstream):
    upstream.reply = lambda body: "No."
    data, settings = tmp_path / "data.json", tmp_path / "policy.yaml"
    data.write_text(json.dumps([RECORDED[0] | {"answers": ["Lima"]}]))
    settings.write_text(json.dumps(policy(model=upstream.model)))
    command = ["eval", str(data), "-p", str(settings), "--judge", "wise", "--regrade", "--json"]
    printed = json.loads(CliRunner().invoke(app, command).stdout)
    assert printed["overall"]["error_allowed"]["value"] == 1
    assert [body["model"] for body in upstream.requests] == ["wise"]


def test_recorded_rows_are_scored_on_the_base_install_with_no_key(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "scipy", "matplotlib", "jinja2", "openai"]))
from guardrail.evaluation import evaluate
found = evaluate({RECORDED}, {policy()}, out="out.jsonl").overall
print(found.coverage.value, found.signals["disagreement"].auroc.value)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == "0.5 0.8\n", run.stderr
    assert len(lines(tmp_path / "out.jsonl")) == 10
