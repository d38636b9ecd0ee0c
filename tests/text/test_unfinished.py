import pytest

from guardrail.text.unfinished import has_more_parts, settled


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ("", "It costs $4."),
        ("", "It costs $4.5"),
        ("", "It was built by Dr. J"),
        ("It costs $4.", " T"),
        ("Es kostet ca. 4 Euro.", " D"),
        ("价格是每月十二美元。", "导"),
        ("", "Yes. I"),
        ("", "Yes. It costs $4. T"),
        ("It costs $4.", "\n\n## Exports\n\nT"),
        ("It costs $4.", "\n\nThese are not covered:\n- W"),
        ("It costs $4.", " (Tax is 5%. S"),
        ("It costs $4.", ' He said "It is cheap. B'),
        ("It costs $4.", "\n\n```python\nx = 1\ny = 2"),
        ("It costs $4.\n\n```python\nx = 1\n```", "\n\nT"),
        ("It costs $4.", "\n\n| Plan | Price |\n|---|---|\n| P"),
        ("", '{"note": "It costs $4. It is cheap.",\n"more": "T'),
        ("", "<think>It costs $4. It is cheap. T"),
        ("", "Each costs $4. So 3 × 4 = 12. T"),
    ],
)
def test_the_start_that_can_stand(start, rest):
    assert settled(start + rest, "What does it cost?") == len(start)


@pytest.mark.parametrize(
    ("seen", "new", "expected"),
    [
        ("It is", " red", False),
        ("It is red", ". ", False),
        ("It is red. ", "T", True),
        ("It is", " red.\n\n- T", True),
        ("It is red. The", " end.", False),
    ],
)
def test_only_a_word_after_a_stop_can_begin_a_part(seen, new, expected):
    assert has_more_parts(seen + new, len(seen)) is expected
