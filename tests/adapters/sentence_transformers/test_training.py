"""`guardrail train` and DeBERTa's faster attention, on a tiny model with random weights."""

import json

import pytest

from guardrail import Guard
from guardrail.adapters.sentence_transformers.windows import Claims
from guardrail.text.reading import read

pytestmark = pytest.mark.model

WORDS = ["the", "door", "is", "red", "blue", "question", "answer", "what", "colour", "?", ".", ":"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A folder with a two-label NLI model of the shipped base's architecture."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("base")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder)
    config = transformers.DebertaV2Config(
        vocab_size=len(vocabulary),
        hidden_size=32,
        pooler_hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        relative_attention=True,
        position_biased_input=False,
        position_buckets=8,
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        id2label={0: "not_entailment", 1: "entailment"},
    )
    torch.manual_seed(0)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    return folder


def row(number, **more):
    colour = "red" if number % 2 else "blue"
    asked = {"question": "What colour?", "context": "The door is red.", "source": f"s{number}"}
    return asked | {"response": f"The door is {colour}.", "correct": colour == "red"} | more


def written(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def unsupported(model, answer):
    checker = {"name": "entailment", "model": str(model)}
    guard = Guard({"detectors": {"grounding": {"checker": checker}}, "deadline_seconds": 600})
    return guard.check("What colour?", answer, context="The door is red.").signals["unsupported"]


def test_an_adapter_learns_its_rows_and_can_be_named(base, tmp_path, guardrail):
    rows, out = written(tmp_path, map(row, range(40))), tmp_path / "own"
    status, said, _ = guardrail("train", rows, "--out", out, "--base", base, "--rate", "0.02")
    assert status == 0 and "Not calibrated" in said and f"model: {out}" in said
    assert unsupported(out, "The door is red.") < 0.5 < unsupported(out, "The door is blue.")


def test_calibration_finds_the_true_odds():
    from guardrail.adapters.sentence_transformers.networks import Settings
    from guardrail.adapters.sentence_transformers.training import calibrate

    def parts(logit, wrong, right):
        return [
            ([logit], ("", "a", [(0, 1)]), marks) for marks in [[(0, 1)]] * wrong + [[]] * right
        ]

    settings = Settings(base="any")
    calibrate(settings, parts(4, 300, 100) + parts(0, 100, 300))
    assert (settings.scale, settings.shift) == pytest.approx((0.549, -1.099), abs=0.01)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(1), row(3)], "some `correct` and some not"),
        ([row(0, urgent="yes"), row(1)], "offsets"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(base, tmp_path, guardrail, rows, message):
    arguments = written(tmp_path, rows), "--out", tmp_path / "own", "--base", base
    status, _, error = guardrail("train", *arguments)
    assert status == 2 and message in error


def test_a_folder_in_use_is_not_overwritten(tmp_path, guardrail):
    status, _, error = guardrail("train", written(tmp_path, [row(0), row(1)]), "--out", tmp_path)
    assert status == 2 and "not empty" in error


def test_marks_follow_their_words_out_of_markdown():
    answer = "Yes. It costs **$30** a month."
    claims = Claims("Q: Yes. It costs $30 a month.", ((3, 7), (8, 29)), read(answer).parts)
    assert [claims.hypothesis[a:b] for a, b in claims.marked(answer, [(14, 21)])] == ["$30"]


def test_an_nli_model_with_two_labels_can_be_named(base):
    from sentence_transformers import CrossEncoder

    from guardrail.adapters.sentence_transformers import Entailment

    pair = "the door is red", "the door is blue"
    [(other, entails)] = CrossEncoder(str(base)).predict([pair], apply_softmax=True)
    assert Entailment(str(base)).relations(pair)[0, 1] == pytest.approx([entails, other, 0])
    assert 0 < unsupported(base, "The door is red.") < 1


def test_a_checkpoint_in_float16_runs_in_float32(base, tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    from guardrail.adapters.sentence_transformers.networks import Classifier

    CrossEncoder(str(base)).half().save(str(tmp_path))
    with Classifier(str(tmp_path), "cpu")._loaded() as model:
        assert next(model.parameters()).dtype == torch.float32


@pytest.mark.parametrize("words", [WORDS * 3, WORDS[:4]], ids=["long", "within reach"])
def test_the_faster_attention_and_lower_precision_give_the_results_of_transformers(base, words):
    import transformers

    from guardrail.adapters.sentence_transformers.tagger import Tagger

    tagger = Tagger(str(base), None, None, None, "cpu")
    inputs = tagger.tokenizer([" ".join(words), "red door"], padding=True, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(base)(**inputs).last_hidden_state

    def error():
        found = tagger._model.deberta(**inputs).last_hidden_state
        return (found - expected)[inputs.attention_mask == 1].abs().mean()

    assert error() < 1e-5
    tagger.freeze()
    assert error() < 0.05
