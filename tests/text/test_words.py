import pytest

from guardrail.text.words import words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café CAFE\u0301 Straße", "cafe cafe strasse"),
        ("1,000; 1\u202f000; 1.000; 1'000; １０００", "1000 1000 1000 1000 1000"),
        (
            "1,234.50; 1.234.567,5; 1,234.500; 3.141; 3,5; 2.0",
            "1234.5 1234567.5 1234.5 3.141 3.5 2",
        ),
        ("0.500; 0,125; 1.500", "0.5 0.125 1500"),
        ("-5, 1912-1921, B-52, 4th", "-5 1912 1921 b 52 4"),
        ("It isn’t C++", "it isn't c++"),
        ("Ёлка мой", "елка мой"),
        ("首都はパリです", "首 都 は パリ です"),
        ("नई दिल्ली", "नई दिल्ली"),
        ("\x00 \ud800 ?!", ""),
    ],
)
def test_words_have_one_spelling(text, expected):
    assert words(text) == expected.split()
