import pytest

from guardrail.detectors.visual_grounding import things


@pytest.mark.parametrize(
    ("sentence", "named"),
    [
        ("Two llamas are standing next to a theodolite.", ["llamas", "theodolite"]),
        (
            "The image shows a kitchen scene with a sink and a kettle.",
            ["kitchen", "sink", "kettle"],
        ),
        ("The room features a lamp.", ["room", "lamp"]),
        ("A heron rests on the clock tower.", ["heron", "clock tower"]),
        ("The girl's right hand holds a hot pot.", ["girl", "hot pot"]),
        ("Lanterns: red ones, above a fountain", ["lanterns", "fountain"]),
        ("A television hangs near an ambulance.", ["television", "ambulance"]),
        ("In the foreground, a variety of colors gives a sense of calmness.", []),
        ("There are no tractors, barns or sheds, but there is a pond.", ["pond"]),
        ("The street isn't lined with trees.", ["street"]),
        ("A boy without a helmet, and a goat.", ["boy", "goat"]),
        ("There is not only a pier but a lighthouse.", ["pier", "lighthouse"]),
        ('A banner reads "Fresh fish".', ["banner"]),
        ("A goat looks at another goat with brown fur.", ["goat"]),
        ("It makes the barn stand out.", ["barn"]),
        ("A large, white van holds a baguette.", ["van", "baguette"]),
        ("", []),
        ("🙂 12 _ ?", []),
    ],
)
def test_things_are_what_could_be_pointed_at(sentence, named):
    assert things(sentence) == named
