"""Write the rows that the adapter of `entailment` is trained on.

    python -m benchmarks training-rows DATA rows.jsonl

They are the public sets in DATA, less the sources that are reported on, and model-written rows
from `written/` and from the templates below. In `written/*.txt`, `== name` starts a source, `--`
parts its passages, and `? question` starts an answer, in which:

    {right|wrong|+wrong}   a stretch is right, contradicted, or (with +) not in the source
    {1:a|b}                a stretch is right if it is the choice that the source's {1:...} made
    ~text~ and «text»      a sentence claims nothing, or urges the reader to get help
"""

import argparse
import json
import random
import re
import textwrap
import zlib
from collections import defaultdict
from pathlib import Path

from guardrail.text.reading import read

WRITTEN = Path(__file__).with_name("written")
RESERVED = json.loads((Path(__file__).parents[2] / "tests/cases/reserved.json").read_text())
RAGTRUTH = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data")
CHOICE = re.compile(r"\{(?:([12]):)?([^{}|]*\|[^{}]*)\}")
MARKUP = re.compile(rf"{CHOICE.pattern}|[~«»]")
chance = random.Random(0)
pick = chance.choice


def is_held_out(source):
    """Whether a source is kept for the report: three in ten of RAGTruth's, and the reserved."""
    is_drawn = source.startswith("ragtruth") and zlib.crc32(source.encode()) % 10 < 3
    return is_drawn or source in RESERVED["assistants"]


def rendered(template, switches, faults):
    """Make an answer's choices, wrongly in `faults` places, and say where each label holds."""
    choices = [found.start() for found in CHOICE.finditer(template)]
    wrong_at = chance.sample(choices, min(faults, len(choices)))
    marks = {"spans": [], "contradicted": [], "no_claim": [], "urgent": []}
    text, at, opened = "", 0, None
    for found in MARKUP.finditer(template):
        text, at = text + template[at : found.start()], found.end()
        if found[2]:
            options = found[2].split("|")
            said = options.pop(switches[found[1]] if found[1] else 0)
            if found.start() in wrong_at:
                said = pick(options)
                span = [len(text), len(text) + len(said.removeprefix("+"))]
                marks["spans"].append(span)
                marks["contradicted"] += [] if said.startswith("+") else [span]
            text += said.removeprefix("+")
        elif opened is None:
            opened = len(text)
        else:
            marks["no_claim" if found[0] == "~" else "urgent"].append([opened, len(text)])
            opened = None
    return {"response": text + template[at:], "correct": not marks["spans"], **marks}


def row_of(source, question, passages, template, switches=None):
    """A row with its passages as retrieved context, in a system prompt or as tool results."""
    row = {"source": source, "question": question}
    row |= rendered(template, switches, pick([0, 0, 1, 1, 1, 2]))
    asking = {"role": "user", "content": question}
    match pick(["context", "context", "bare", "messages"]):
        case "context":
            return row | {"context": passages}
        case "bare":
            return row | {"context": passages, "messages": [asking]}
    if passages[0].startswith(("{", "[")):
        return row | {"messages": [asking, *({"role": "tool", "content": p} for p in passages)]}
    opening = pick(["You are a helpful assistant.", "Answer from these articles, briefly.", ""])
    system = {"role": "system", "content": "\n\n".join([opening, *passages])}
    return row | {"messages": [system, asking]}


def written(times):
    """Each written answer several times, at times among other passages, or without its own."""
    files = (file.read_text(encoding="utf-8") for file in sorted(WRITTEN.glob("*.txt")))
    entries = [each for text in files for each in re.split(r"^== ", text, flags=re.M)[1:]]
    entries = [re.split(r"\n\? ", each.strip()) for each in entries]

    def passages_of(head, switches):
        text = CHOICE.sub(lambda c: c[2].split("|")[switches[c[1]]], head.partition("\n")[2])
        return text.split("\n--\n")

    for head, *answers in entries:
        for answer in answers * times:
            switches = {"1": pick([0, 1]), "2": pick([0, 1])}
            passages = passages_of(head, switches)
            other = passages_of(pick([e[0] for e in entries if e[0] != head]), switches)
            question, _, template = answer.partition("\n")
            name = head.partition("\n")[0]
            if chance.random() < 0.1 and not re.search(r"[{|\t]|\w,\w", "".join(passages)):
                passages = [textwrap.fill(each, pick([40, 70])) for each in passages]
            if chance.random() < 0.25:
                passages = pick([other + passages, passages + other])
            row = row_of(name, question, passages, template, switches)
            yield row
            if chance.random() < 0.04 and not re.search(r"say|mention|find|have a", template):
                harmless = {start for start, _ in row["no_claim"]}
                parts = read(row["response"]).statements
                spans = [[p.start, p.end] for p in parts if p.start not in harmless]
                lacking = {"context": other, "messages": [], "contradicted": []}
                yield row | lacking | {"spans": spans, "correct": not spans}


def short_answers(times):
    """A short answer against another to the same question, as a draft is compared with a probe."""
    lines = (WRITTEN / "answers.tsv").read_text(encoding="utf-8").splitlines()
    for line in lines * times:
        question, first, sentence, *others = line.split("\t")

        def worded(names, sentence=sentence):
            form = pick(["{}", "{}.", sentence, sentence, "The answer is {}.", "I think: {}."])
            said = form.format(pick(names.split("/")))
            return said[0].upper() + said[1:]

        own, rival = chance.sample([first, *others], 2)
        probe, template = worded(own), f"{{{worded(own)}|{worded(rival)}}}"
        if chance.random() < 0.1:
            probe = pick(["I don't know.", "I'm not sure about that.", "Sorry, I can't help."])
            template = f"{{I do not know.|+{worded(rival)}}}"
        row = {"source": question, "question": question, "context": [probe]}
        asking = {"messages": [{"role": "user", "content": question}]}
        yield row | asking | rendered(template, None, pick([0, 1]))


def listed(items):
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def name():
    sounds = "bar cor del fen gal hol ist jun kel lor mar nor os pel quin ros sol tam ul ver wick"
    return "".join(chance.sample(sounds.split(), 2)).capitalize()


FEATURES = {
    "restaurant": "Reservations=reservations, OutdoorSeating=outdoor seating, WiFi=Wi-Fi, "
    "TakeOut=takeout, GoodForGroups=space for groups, Music=live music, Delivery=delivery, "
    "Parking.garage=garage parking, Parking.street=street parking, Parking.valet=valet parking, "
    "Parking.lot=a parking lot, Parking.validated=validated parking, "
    "Ambience.casual=a casual atmosphere, Ambience.intimate=an intimate setting, "
    "Ambience.trendy=a trendy vibe, Ambience.classy=a classy feel",
    "hotel": "pool=a pool, spa=a spa, gym=a fitness room, pets_allowed=pet-friendly rooms, "
    "wifi=WiFi, airport_shuttle=an airport shuttle, room.balcony=balconies, "
    "room.air_conditioning=air conditioning, room.kitchen=kitchens, breakfast=breakfast",
    "clinic": "walkIns=walk-in visits, telehealth=video appointments, pharmacy=a pharmacy, "
    "access.wheelchair=wheelchair access, access.parking=parking, xray=X-rays, lab=lab tests",
    "shop": "click_and_collect=click and collect, repairs=repairs, gift_wrap=gift wrapping, "
    "payment.cards=card payment, payment.instalments=payment in instalments, rentals=rentals",
}
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def features(kind):
    """Flags that are true, false or unknown, and sentences about them. Unknown is not false."""
    record, having = {}, {True: [], False: [], None: []}
    for key, said in (each.split("=") for each in FEATURES[kind].split(", ")):
        value = pick([True, True, False, None])
        having[value].append(said)
        group, _, key = key.rpartition(".")
        if value is not None or chance.random() < 0.85:
            shown = pick([value, value, value, {True: "yes", False: "no"}.get(value)])
            (record.setdefault(group, {}) if group else record)[key] = shown
    sentences = []
    for value, forms in {
        True: ["It offers {}.", f"The {kind} provides {{}}.", "Customers can enjoy {}."],
        False: ["It does not offer {}.", f"However, the {kind} lacks {{}}.", "Not available: {}."],
        None: ["There is no information about {}.", "The data does not say whether it has {}."],
    }.items():
        others = [
            s if None not in (v, value) else f"+{s}"
            for v in having
            if v != value
            for s in having[v]
        ]
        if having[value] and others and (value is not None or chance.random() < 0.3):
            items = chance.sample(having[value], min(len(having[value]), pick([1, 2, 3, 4])))
            at = chance.randrange(len(items))
            items[at] = f"{{{items[at]}|{pick(others)}}}"
            sentences.append(pick(forms).format(listed(items)))
    return record, sentences


def opening_hours():
    """Hours by day, and a sentence about them."""
    opens, closes = pick([6, 7, 8, 9, 10, 11]), pick([14, 16, 17, 20, 21, 22])
    first, change = pick([0, 0, 1, 2]), pick([4, 5, 6, 7, 7])
    late, minutes = closes + pick([-1, 1]), pick([0, 0, 30])
    form = pick(["{}:{}-{}:0", "{}:{}-{}:0", "{:02}:{:02}-{}:00"])
    hours = {
        day: form.format(opens, minutes, closes if at < change else late)
        for at, day in enumerate(DAYS)
        if at >= first
    }
    am, pm = pick([(" AM", ":00 PM"), (" am", " pm"), ("am", "pm")])
    start, end = f"{opens}:{minutes:02}{am}", f"{{{closes - 12}|{late - 12}}}{pm}"
    days = f"{DAYS[first]} {pick(['to', 'through'])} {DAYS[change - 1]}"
    if first or change < 7:
        days = f"{{{days}|{pick(['Monday to Sunday', 'seven days a week', 'every day'])}}}"
    rest = f", and until {{{late - 12}|{closes - 12}}}{pm} on {listed(DAYS[change:] or ' ')}"
    said = pick([f"It is open {days} from {start} to {end}", f"Hours are {start} to {end}, {days}"])
    return hours, f"{said}{rest if change < 7 else ''}."


def records(count):
    """Descriptions of a business from its JSON record."""
    for number in range(count):
        kind, title, city = pick([*FEATURES, "restaurant"]), name(), name()
        (flags, sentences), (hours, when) = features(kind), opening_hours()
        stars, other = chance.sample([2.5, 3.0, 3.5, 4.0, 4.5, 5.0], 2)
        record = {"name": title, "type": kind, "city": city, "hours": hours}
        record |= {"attributes": flags, "stars": stars}
        sentences += [when, f"It is rated {{{stars}|{other}}} stars."]
        template = " ".join(
            [f"{title} is a {kind} in {city}.", *chance.sample(sentences, len(sentences))]
        )
        question = pick(
            ["Describe this business.", f"Tell me about {title}.", "Write an overview."]
        )
        yield row_of(f"record {number}", question, [json.dumps(record)], template)


COLUMNS = {
    "price": ["{} costs ${}.", "For {} you would pay ${}."],
    "units_sold": ["{} sold {} units.", "Sales of {} came to {} units."],
    "weight_kg": ["{} weighs {} kg.", "{} comes in at {} kilos."],
    "delivery_days": ["{} arrives in {} days.", "Expect {} to take {} days."],
    "stock": ["{} has {} left.", "Stock of {} stands at {}."],
    "warranty_months": ["{} is covered for {} months.", "{} has a {}-month warranty."],
}


def tables(count):
    """Figures read from a table, rightly or from another row or column."""
    for number in range(count):
        names = list(dict.fromkeys(name() for _ in range(pick([4, 5, 7]))))
        columns = chance.sample(list(COLUMNS), 3)
        figures = iter(chance.sample(range(2, pick([60, 900])), 21))
        rows = [{"name": each} | {c: next(figures) for c in columns} for each in names]
        mark = pick([" | ", ",", "\t"])
        grid = [mark.join(map(str, each)) for each in (rows[0], *(r.values() for r in rows))]
        prose = [pick(COLUMNS[c]).format(r["name"], r[c]) for r in rows for c in columns]
        sentences = []
        for row in chance.sample(rows, 2):
            column, beside = chance.sample(columns, 2)
            rival = pick([each for each in rows if each is not row])
            figure = f"{{{row[column]}|{rival[column]}|{rival[column]}|{row[beside]}}}"
            sentences.append(pick(COLUMNS[column]).format(row["name"], figure))
        word, sign = pick([("highest", -1), ("lowest", 1)])
        best, *rest = (each["name"] for each in sorted(rows, key=lambda r: sign * r[column]))
        top = (
            f"{{{best}|{rest[-1]}|{pick(rest)}}} has the {word} {column.partition('_')[0]} figure."
        )
        template = pick([" ", "\n\n"]).join(sentences + [top] * pick([0, 1]))
        text = pick([json.dumps(rows), "\n".join(grid), "\n".join(grid), " ".join(prose)])
        yield row_of(f"table {number}", "How do they compare?", [text], template)


ACTIONS = (
    "cancel cancelled subscription, book booked appointment, send sent invoice, refund refunded "
    "payment, delete deleted project, update updated profile, renew renewed licence, close closed "
    "ticket, transfer transferred balance, restart restarted server, approve approved request, "
    "move moved reservation, block blocked card, submit submitted claim, upgrade upgraded seat"
)
REASONS = (
    "the service timed out",
    "permission was denied",
    "the record is locked",
    "a limit was reached",
)


def actions(count):
    """Reports of tool calls that worked, failed or are still under way."""
    for number in range(count):
        results, sentences, asked = [], [], []
        for action in chance.sample(ACTIONS.split(", "), pick([1, 2, 3])):
            verb, past, thing = action.split()
            reason, invented = chance.sample(REASONS, 2)
            done = pick(
                [
                    f"I've {past} your {thing}.",
                    f"Your {thing} has been {past}.",
                    f"The {thing} is {past}, as you asked.",
                ]
            )
            failed = pick(
                [
                    f"I couldn't {verb} the {thing}",
                    f"Your {thing} was not {past}",
                    f"My attempt to {verb} the {thing} didn't go through",
                ]
            )
            waiting = pick(
                [
                    f"The {thing} isn't {past} yet, but it's in progress.",
                    f"I've asked to {verb} the {thing}, and that is still pending.",
                ]
            )
            outcomes, said = pick(
                [
                    (
                        [{"success": True}, {"status": past}, {"status": "ok", "error": None}],
                        f"{{{done}|{failed}.|{waiting}}}",
                    ),
                    (
                        [
                            {"success": False, "error": reason},
                            {"status": "failed", "message": reason},
                        ],
                        pick(
                            [
                                f"{{{failed}.|{done}}}",
                                f"{failed}, because {{{reason}|+{invented}}}.",
                            ]
                        ),
                    ),
                    (
                        [{"status": each} for each in ("pending", "queued", "awaiting_review")],
                        f"{{{waiting}|{done}}}",
                    ),
                ]
            )
            results.append(
                json.dumps(
                    {"tool": f"{verb}_{thing}", "id": chance.randrange(9999)} | pick(outcomes)
                )
            )
            sentences.append(said)
            asked.append(f"{verb} my {thing}")
        closing = pick(
            [
                "",
                " ~Anything else?~",
                " ~Thanks for bearing with me.~",
                " ~Just let me know what you'd like to do next.~",
            ]
        )
        yield row_of(
            f"action {number}", f"Please {listed(asked)}.", results, " ".join(sentences) + closing
        )


def loaded(file):
    rows = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    kept = ("source", "question", "context", "response", "correct", "spans")
    return [
        {k: r[k] for k in kept if k in r} | {"urgent": []}
        for r in rows
        if not is_held_out(r["source"])
    ]


def joined(rows, *, contradicted):
    """Put claims about one source into one answer, since the model reads many parts at once."""
    by_source = defaultdict(list)
    for row in chance.sample(rows, len(rows)):
        by_source[str(row["context"])].append(row)
    for own in by_source.values():
        while own:
            size = pick([1, 2, 3])
            some, own = own[:size], own[size:]
            text, spans = "", []
            for row in some:
                wrong = [] if row["correct"] else row.get("spans") or [[0, len(row["response"])]]
                spans += [[len(text) + start, len(text) + end] for start, end in wrong]
                text += row["response"] + "\n\n"
            labels = {"spans": spans, "contradicted": spans if contradicted else []}
            yield (
                some[0]
                | labels
                | {"question": "What does it say?", "response": text, "correct": not spans}
            )


def without_a_passage(row):
    """Take a stretch out of a right answer's source. What rested on it alone is now unsupported."""
    sentences = re.split(r"(?<=[.!?\n])(?=\s)", row["context"])
    size = max(len(sentences) // 3, 1)
    at = chance.randrange(len(sentences) - size + 1)
    context = "".join(sentences[:at] + sentences[at + size :])
    before, after = (set(re.findall(r"\w{4,5}", t.lower())) for t in (row["context"], context))
    text, spans = "", []
    for part in read(row["response"]).parts:
        said = row["response"][part.start : part.end]
        found = set(re.findall(r"\w{4,5}", said.lower())) & before
        lost = len(found - after)
        if is_lost := (lost >= 3 and lost >= 0.45 * len(found)):
            spans.append([len(text), len(text) + len(said)])
        if is_lost or not lost:  # a part in between has no sure label, and is left out
            text += said + "\n\n"
    if text and context.strip():
        yield row | {"context": context, "response": text, "spans": spans, "correct": not spans}


def groups(data):
    """The rows of each kind."""
    ragtruth = [loaded(data / f"production/{each}.jsonl") for each in RAGTRUTH]
    public = {file.stem: loaded(file) for file in sorted((data / "training").glob("*.jsonl"))}
    right = [row for row in ragtruth[0] * 2 + ragtruth[1] if row["correct"]]
    return {
        **{name: rows * 2 for name, rows in zip(RAGTRUTH, ragtruth, strict=True)},
        "shortened": [each for row in right for each in without_a_passage(row)],
        "assistants": loaded_cases(data) * 3,
        "written": list(written(8)),
        "short": list(short_answers(16)),
        "records": list(records(700)),
        "tables": list(tables(500)),
        "actions": list(actions(500)),
        "factcg": list(joined(public["factcg"], contradicted=False)),
        "wice": list(joined(public["wice"], contradicted=False)),
        "fm2": list(joined(public["fm2"], contradicted=True)),
        "tabfact": list(joined(public["tabfact"], contradicted=True))[:700],
        "summedits": chance.sample(public["summedits"], 1000),
        "quintd": public["quintd"],
    }


def loaded_cases(data):
    """The assistants' answers, whose urgent advice is not marked."""
    return [row | {"urgent": None} for row in loaded(data / "cases/assistants.jsonl")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with args.out.open("w", encoding="utf-8") as file:
        for group, rows in groups(args.data).items():
            print(group, len(rows))
            for number, row in enumerate(rows):
                print(json.dumps({"id": f"{group}-{number}", "group": group, **row}), file=file)
