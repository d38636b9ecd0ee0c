import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail.console.rendering import rendered
from guardrail.text.reading import read

OUR_TAGS = r'</?(p|ul|ol|li|h[34]|hr|br|em|strong|s|code|pre|small|blockquote|table|t[rhd]|thead|tbody|details|summary|div)( dir="auto"| value="\d+"| class="scroll")?>'  # noqa: E501
PIECES = [
    *("Cats purr. ", "dog", "é😀", "7", " ", "\n", "\n\n", "\r\n", "\t", "\0", "\\", "&amp;"),
    *("**", "*", "_", "`", "~~", "# ", "- ", "1. ", "> ", "|", "|a|\n|-|\n", "```", "---"),
    *("<b>", "<think>", "</think>", "[x](y)", "![", "[n]: z", '{"a": "b"}', "    "),
]


def marked(text):
    reading = read(text)
    spans = [(part.start, part.end) for part in reading.parts]
    result = rendered(reading, spans, lambda index, piece, _: f"«{index}:{piece}»")
    return str(result).replace(' dir="auto"', "")


def letters(text):
    return "".join(filter(str.isalpha, text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Pets\nCats **purr**.", "<h3>«0:Pets»</h3><p>«1:Cats <strong>purr</strong>.»</p>"),
        (
            "**Cats purr. Dogs** bark.",
            "«0:<strong>Cats purr.</strong>»<strong> </strong>«1:<strong>Dogs</strong> bark.»",
        ),
        ("1. 1 cat\n2. 2", '<ol><li value="1">«0:1 cat»</li><li value="2">«1:2»</li></ol>'),
        ("It is. It is.", "<p>«0:It is.» «1:It is.»</p>"),
        ("See [it](https://a.example).", "<p>«0:See it<small>(https://a.example)</small>.»</p>"),
        (
            '{"a": 1,\n "b": "<"}',
            "<pre>{«0:&#34;a&#34;: 1»,\n «1:&#34;b&#34;: &#34;&lt;&#34;»}</pre>",
        ),
        ("|a|\n|-|\n|b|c|", "<tr><td>«1:b»</td><td>«1:c»</td></tr>"),
        ("|a|\n|-|\n||c|", "<tr><td></td><td>«1:c»</td></tr>"),
        ("<think>Cats purr.</think>Cats purr.", "</pre></details><p>«0:Cats purr.»</p>"),
    ],
)
def test_markdown_is_rendered_with_each_part_marked_where_it_stands(text, expected):
    assert expected in marked(text)


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_every_word_is_shown_once_and_no_tag_is_the_models(text):
    bare = re.sub(OUR_TAGS, "", marked(text).replace("The model's thinking", ""))
    assert "<" not in bare and letters(html.unescape(bare)) == letters(text)


@pytest.mark.parametrize(
    "text",
    [
        "![a cat](http://127.0.0.1:9/cat.png)",
        "[here](javascript:alert(1)) <javascript:alert(1)>",
        '<img src=x onerror="alert(1)"><script>alert(1)</script>',
        '```"><b>\ncode\n```',
        f"{'> ' * 200}deep\n\nafter",
    ],
)
def test_nothing_is_linked_fetched_run_or_hidden(text):
    bare = re.sub(OUR_TAGS, "", marked(text))
    assert "<" not in bare and letters(html.unescape(bare)) == letters(text)
