import jsonschema
import pytest
from ruamel.yaml import YAML

from guardrail import CheckFailed, Declaration, Guard, Policy, PolicyError
from guardrail.adapters.openai import OpenAIModel
from guardrail.policy.decide import decide
from guardrail.policy.policy import presets
from guardrail.policy.remarks import json_schema
from guardrail.testing import confident
from tests.policies import policy

CLEAN = """\
version: 1
name: bot
model: {provider: openai, name: small}
detectors:
  inv_entropy: {perturber: reframe, probes: 4}
rules:
  - name: unstable
    when: {disagreement: {above: 0.001}}
    action: abstain
    message: Je ne suis pas sûr.
default: allow
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
        return Policy.load(tmp_path / "policy.yaml")

    return load


@pytest.mark.parametrize(
    "old, new, line, cause",
    [
        ("default", "defualt", 11, 'unknown key "defualt". Did you mean "default"?'),
        ("probes", "prbes", 5, 'Did you mean "probes"?'),
        ("above", "abov", 8, 'Did you mean "above"?'),
        ("inv_entropy", "inventropy", 5, 'Did you mean "inv_entropy"?'),
        ("reframe", "paraphrse", 5, 'Did you mean "paraphrase"?'),
        ("reframe", "'no.such:thing'", 5, "cannot import"),
        ("openai", "opnai", 3, 'Did you mean "openai"?'),
        (
            "disagreement",
            "disagreemnt",
            8,
            'unknown signal "disagreemnt". Did you mean "disagreement"?',
        ),
        ("abstain", "abstian", 9, 'Did you mean "abstain"?'),
        ("default: allow", "default: allow\ndefault: refuse", 12, 'duplicate key "default"'),
        ("0.001", ".nan", 8, "finite"),
        ("0.001", "true", 8, "expected a number"),
        ("0.001", "80", 8, "from 0 to 1, so 80 is out of range. Did you mean 0.8?"),
        ("0.001", "0,5", 8, '"0,5" has a comma'),
        ("0.001", '"0,5"', 8, '"0,5" has a comma'),
        ("0.001", "0.6, below: 0.4", 8, "no value is both"),
        ("0.001", "null", 8, "give a threshold"),
        ("0.001", "p95", 8, "Add `calibration: FILE`"),
        ("0.001", "p100", 8, "a percentile such as p95"),
        ("{above: 0.001}", "0.5", 8, "{above: 0.5}"),
        ("{above: 0.001}", ">0.5", 8, "{above: 0.5}"),
        ("{disagreement: {above: 0.001}}", "{}", 8, "at least one condition"),
        ("disagreement", "conflict", 8, "Add `euq: {}` under detectors"),
        ("disagreement", "risk", 8, "guardrail calibrate"),
        ("inv_entropy: {perturber: reframe, probes: 4}", "euq: {}", 5, "provider: transformers"),
        ("probes: 4", "probes: 0", 5, "greater than or equal to 1"),
        ("probes: 4", "probes: 2.5", 5, "whole number"),
        ("reframe", "resample, temperature: 0", 5, "only repeats the draft"),
        ("    action: abstain\n", "", 7, '"action" is missing'),
        ("abstain", "allow", 10, "use warn"),
        ("abstain", "abstain\n    to: human", 10, "goes with the action escalate"),
        ("abstain", "escalate\n    to: {provider: openai, nme: big}", 10, 'Did you mean "name"?'),
        ("default: allow", "default: escalate\naudit: {store: digests}", 11, "store: text"),
        ("name: small", "name: small, api_key: sk-1", 3, "environment only"),
        ("name: small", "name: small, device: cuda", 3, "no meaning for the provider openai"),
        ("version: 1", "version: 2", 1, "Upgrade"),
        ("  inv_entropy", "\tinv_entropy", 5, "tab"),
        ("version: 1", "version:\xa01", 1, "no-break space"),
        ("version: 1", "```yaml\nversion: 1", 1, "Markdown"),
        ("Je ne suis pas sûr.", "Call desk #5", 10, "Put the text in quotes"),
        ("Je ne suis pas sûr.", "Sorry: no", 10, "quote text"),
        ("name: bot", "a: &a [1, 1]\nb: [*a, *a]", 3, "aliases"),
        ("name: bot", "name: " + "[" * 5000, 2, "nested"),
        ("name: bot", "name: !!python/name:os.system", 2, "tag"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faulty_policy_does_not_load_and_says_where_and_why(load, old, new, line, cause):
    with pytest.raises(PolicyError) as caught:
        load(CLEAN.replace(old, new))
    assert f"policy.yaml:{line}: " in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "empty"),
        ("- a", "a map"),
        ("a: 2020-13-45", "not valid"),
        ("a: \0", "not valid"),
        ("a: 1\n---\nb: 2", "document"),
    ],
)
def test_file_that_is_no_policy_gets_a_message(load, text, cause):
    with pytest.raises(PolicyError, match=cause):
        load(text)


@pytest.mark.parametrize(
    "text, encoding",
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("0.001", "1e-3"), "utf-8"),
        (CLEAN.replace("0.001", '"0.001"').replace("4", "'4'"), "utf-8"),
        (CLEAN.replace("abstain", "Abstain").replace("reframe", "Reframe"), "utf-8"),
    ],
)
def test_other_spellings_load_as_the_clean_file_does(load, text, encoding):
    assert load(text, encoding).document() == load(CLEAN).document()


def test_legacy_encoding_is_not_guessed(load):
    with pytest.raises(PolicyError, match=r"policy\.yaml:10: .*UTF-8"):
        load(CLEAN, "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_encoding_is_refused_with_its_cause(load, encoding):
    with pytest.raises(PolicyError, match=r"policy\.yaml: .*UTF-16.*Save it as UTF-8"):
        load(CLEAN, encoding)


class Undeclared:
    async def measure(self, inquiry):
        raise NotImplementedError


class DeclaredAsMapping(Undeclared):
    @property
    def declaration(self):
        return {"signals": ("doubt",)}


class Counting(Undeclared):
    reads = 0

    @property
    def declaration(self):
        self.reads += 1
        return Declaration(signals=("doubt",))


@pytest.mark.parametrize("kind", [Undeclared, DeclaredAsMapping])
def test_detector_without_a_declaration_is_refused(kind):
    for detectors in ({"mine": kind()}, {f"{__name__}:{kind.__name__}": {}}):
        with pytest.raises(PolicyError, match=r"declaration = Declaration\("):
            Policy.load({"detectors": detectors})


def test_declarations_are_computed_once_and_follow_a_change_of_detectors():
    detector = Counting()
    loaded = Policy.load({"detectors": {"mine": detector}})
    assert loaded.declarations is loaded.declarations
    assert "doubt" in loaded.replace(default="warn").signals
    assert detector.reads == 1
    assert list(loaded.replace(detectors={"logprobs": {}}).declarations) == ["logprobs"]


def test_resampling_gives_no_instability():
    rules = [{"when": {"instability": {"above": 0.5}}, "action": "abstain"}]
    with pytest.raises(PolicyError, match="see its perturber"):
        Policy.load(policy({"perturber": "resample"}, rules=rules))


def test_euq_is_refused_for_a_function():
    with pytest.raises(PolicyError, match="output head"):
        Guard({"detectors": {"euq": {}}}, model=lambda messages: "")


def test_euq_is_refused_for_an_api_model():
    with pytest.raises(PolicyError, match="output head"):
        Guard({"detectors": {"euq": {}}}, model=OpenAIModel("small"))


def test_unknown_preset_gets_the_nearest_name():
    with pytest.raises(PolicyError, match='Did you mean "openai"'):
        Policy.load("opnai")


def test_revision_follows_what_the_policy_says_and_not_where_the_log_is():
    def revision(**keys):
        return Guard(policy(**keys), model=confident("Eliot")).ask("Who wrote it?").revision

    assert (
        revision() == revision(audit={"url": "sqlite:///elsewhere.db"}) != revision(default="warn")
    )


@pytest.mark.parametrize("name", presets())
def test_preset_fits_the_schema_and_survives_a_round_trip(name):
    written = YAML(typ="safe").load(presets()[name])
    jsonschema.validate(written, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written | {"detectors": {"euq": {"typo": 1}}}, json_schema())
    document = Policy.load(name).document()
    assert Policy.load(document).document() == document


RULES = Policy.load(
    policy(
        default="warn",
        rules=[
            {
                "when": {"declined": {"above": 0.5}, "instability": {"below": 0.2}},
                "action": "refuse",
            },
            {
                "when": {"any": [{"disagreement": {"above": 0.5}}, {"declined": {"above": 0.5}}]},
                "action": "abstain",
            },
        ],
    )
)


@pytest.mark.parametrize(
    "declined, instability, disagreement, action",
    [(1, 0, 1, "refuse"), (1, 0.2, 0, "abstain"), (0, 0, 0.6, "abstain"), (0.5, 0, 0.5, "warn")],
)
def test_first_rule_whose_conditions_all_hold_wins(declined, instability, disagreement, action):
    signals = {"declined": declined, "instability": instability, "disagreement": disagreement}
    assert decide(RULES, signals).action == action


def test_rule_on_a_missing_signal_is_not_a_miss():
    with pytest.raises(CheckFailed, match="disagreement"):
        decide(RULES, {"declined": 0})
