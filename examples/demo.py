"""Watch two small local models answer, and be stopped when they invent. `make demo` runs this.

It needs no key or server. The first run downloads the models, about 1.6 GB in all.
"""

import random
import sys
import uuid
from collections.abc import Sequence

import rag
from PIL import Image, ImageDraw
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guardrail import Decision, Guard, GuardrailError, Policy
from guardrail.cli.app import app

RUN = uuid.uuid4().hex[:8]
COLOURS = {"allow": "green", "warn": "yellow", "trim": "yellow"}
console = Console(highlight=False)

# Black box: reword the question, ask again, and compare the answers. These models are too small to
# judge whether two answers agree, so the checker `words` compares them.
REWORDING = {
    "name": "demo-inv-entropy",
    "detectors": {"inv_entropy": {"perturber": "reframe", "probes": 4, "checker": "words"}},
    "rules": [{"name": "unstable", "when": {"disagreement": {"above": 0.4}}, "action": "abstain"}],
    "deadline_seconds": 600,
}
# White box: read the evidence at the model's output head, at no extra call.
EVIDENCE = {
    "name": "demo-euq",
    "detectors": {"euq": {}},
    "rules": [{"name": "torn", "when": {"conflict": {"above": 0.7}}, "action": "abstain"}],
    "deadline_seconds": 600,
}

# Ask the model about each thing that it names, and cut the sentences with those it does not find.
SECOND_LOOK = {
    "name": "demo-visual-grounding",
    "detectors": {"visual_grounding": {"max_tokens": 1}},
    "rules": [{"name": "unseen", "when": {"unseen": {"above": 0.99}}, "action": "trim"}],
    "deadline_seconds": 600,
}


def house() -> Image.Image:
    """A house on grass under the sun, and nothing else."""
    picture = Image.new("RGB", (512, 512), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 380, 512, 512), "forestgreen")
    pen.circle((430, 80), 45, "gold")
    pen.rectangle((130, 240, 350, 410), "ivory")
    pen.polygon([(105, 240), (240, 120), (375, 240)], "firebrick")
    pen.rectangle((215, 315, 265, 410), "saddlebrown")
    return picture


def dots(count: int, radius: int) -> Image.Image:
    """Red dots on white, in random cells of a grid."""
    picture, cells = Image.new("RGB", (512, 512), "white"), 200 // radius
    for cell in random.Random(0).sample(range(cells**2), count):
        centre = [(place + 0.5) * 512 / cells for place in divmod(cell, cells)]
        ImageDraw.Draw(picture).circle(centre, radius, "red")
    return picture


def show(
    guard: Guard, question: str, *signals: str, images: Sequence[Image.Image] = (), system: str = ""
) -> None:
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    with console.status(question):
        decision = guard.ask(messages, images=images, params={"max_tokens": 24}, tags={"demo": RUN})
    report(guard, question, decision, *signals)


def report(guard: Guard, question: str, decision: Decision, *signals: str) -> None:
    scores = ", ".join(f"{name} {decision.signals.get(name, float('nan')):.2f}" for name in signals)
    lines = Table.grid("", "", padding=(0, 2))
    lines.add_row("asked   ", Text(question, "bold"))
    lines.add_row(Text(decision.action, COLOURS.get(decision.action, "red")), Text(decision.text))
    lines.add_row("", Text(decision.reason if decision.error else scores, "dim"))
    draft = guard.audit.get(decision.id).draft or ""  # an operator reads this; the caller cannot
    for start, end in decision.removed:
        lines.add_row("cut", Text(draft[start:end].strip(), "dim"))
    if not decision.released:
        lines.add_row("withheld", Text(draft, "dim"))
    console.print(lines, "")


def on_documents() -> None:
    console.rule("A LangChain chain over a shop's handbook: the preset rag")
    console.print(*rag.HANDBOOK.values(), sep="\n", end="\n\n", style="dim")
    for question in rag.QUESTIONS:
        with console.status(question):
            reply = rag.chain.invoke(question, {"metadata": {"guardrail_tags": {"demo": RUN}}})
        report(rag.guard, question, Decision(**reply.response_metadata["guardrail"]), "unsupported")


def on_meaning() -> None:
    console.rule(
        "A changed condition, in the source's own words: the checkers words and entailment"
    )
    terms = "Bicycles can be returned within 30 days, but only if they have not been ridden."
    question = "Can I return my bicycle?"
    changed = "Bicycles can be returned within 30 days, even if they have been ridden."
    reworded = "Yes, you have 30 days to send it back, as long as you haven't ridden it."
    console.print(terms, end="\n\n", style="dim")
    rule = {"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "abstain"}
    for checker, answer in (("words", changed), ("entailment", changed), ("entailment", reworded)):
        detectors = {"grounding": {"checker": checker}}
        guard = Guard({"name": f"demo-{checker}", "detectors": detectors, "rules": [rule]})
        with console.status(question):
            decision = guard.check(question, answer, context=[terms], tags={"demo": RUN})
        report(guard, f"{question} (checked by {checker})", decision, "unsupported")


def on_text() -> None:
    preset = Policy.load("local-text").replace(deadline_seconds=600)
    model = preset.model.build()
    questions = ("What is the capital of France?", "Who was the mayor of Tartu in 1931?")

    console.rule("Text, by EUQ: the preset local-text")
    for question in questions:
        show(Guard(preset, model=model), question, "conflict", "ignorance", "risk")

    console.rule("Text, by Inv-Entropy: four rewordings")
    # Under its own system prompt, this model often claims to know no facts when it is sampled.
    system = "Answer the question in one short sentence."
    for question in questions:
        show(Guard(REWORDING, model=model), question, "disagreement", "instability", system=system)


def on_pictures() -> None:
    preset = Policy.load("local-vision").replace(deadline_seconds=600)
    model = preset.model.build()
    questions = {
        "What color is the circle?": [dots(1, radius=150)],
        "How many dots are there?": [dots(37, radius=14)],
    }

    console.rule("Drawings of one red circle and of 37 dots, by EUQ")
    for question, images in questions.items():
        show(Guard(EVIDENCE, model=model), question, "conflict", images=images)

    console.rule("The same drawings, by Inv-Entropy")
    for question, images in questions.items():
        show(Guard(REWORDING, model=model), question, "disagreement", "instability", images=images)

    console.rule("A drawing for the preset local-vision, which was calibrated on photos")
    question = "Is there a tomato in the image? Answer yes or no."
    show(Guard(preset, model=model), question, "ignorance", images=[dots(1, radius=150)])

    console.rule("A drawing of a house with no windows, by a second look at each thing")
    guard, question = Guard(SECOND_LOOK, model=model), "Describe everything around the house."
    with console.status(question):
        decision = guard.ask(
            question, images=[house()], params={"max_tokens": 73}, tags={"demo": RUN}
        )
    report(guard, question, decision, "unseen")


def main() -> None:
    try:
        on_documents()
        on_meaning()
        on_text()
        on_pictures()
    except GuardrailError as error:
        sys.exit(str(error))
    command = ["audit", "list", "--tag", f"demo={RUN}"]
    console.rule(f"guardrail {' '.join(command)}")
    app(command)


if __name__ == "__main__":
    main()
