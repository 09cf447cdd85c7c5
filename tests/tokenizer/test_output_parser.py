import random

import pytest

from llmrun.tokenizer.parsers.chat_format import TOOL_CALL_FORMATS, ChatFormat
from llmrun.tokenizer.parsers.output_parser import OutputParser, SegmentType
from llmrun.tokenizer.parsers.text_reader import TextReader

ARGUMENTS = r'{"a": "}\"</tool_call>\\", "é": {"b": [1234567890123456789.5]}}'
HERMES_CALL = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
BARE_CALL = f'{{"name": "f", "parameters": {ARGUMENTS}}}'
MISTRAL_CALL = f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}"
DEEPSEEK_CALL = (
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{ARGUMENTS}\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)
CALL = ("f", ARGUMENTS)
MISTRAL = next(each for each in TOOL_CALL_FORMATS if each.matches_template("[TOOL_CALLS]"))


def parse_chunks(chunks, tool_names=("f",), template_call_format=MISTRAL, **kwargs):
    """Return the reasoning, the content and the calls."""
    parser = OutputParser(
        ChatFormat(template_call_format=template_call_format, **kwargs), tool_names
    )
    segments = [segment for chunk in chunks for segment in parser.push(chunk)]
    segments += parser.push("", is_final=True)
    assert "".join(segment.text for segment in segments) == "".join(chunks)
    return (
        "".join(segment.text for segment in segments if segment.type is SegmentType.REASONING),
        "".join(segment.text for segment in segments if segment.type is SegmentType.CONTENT),
        [segment.tool_call[1:] for segment in segments if segment.tool_call],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\na < b\n</think>\n\nYes\n", ("a < b", "Yes\n", [])),
        ("<think>\n\n</think>\n\nYes", ("", "Yes", [])),
        ("<think>truncated </thi", ("truncated </thi", "", [])),
        (f"<think>{HERMES_CALL}</think>", (HERMES_CALL, "", [])),
        (f"<think>a</think>\n\n{HERMES_CALL}\n{HERMES_CALL}\n", ("a", "", [CALL, CALL])),
        (f"Let me see.\n{HERMES_CALL}", ("", "Let me see.", [CALL])),
        (HERMES_CALL.removesuffix("l_call>"), ("", "", [CALL])),
        (f" {BARE_CALL}", ("", "", [CALL])),
        (f"{BARE_CALL}; {BARE_CALL}", ("", "", [CALL, CALL])),
        ('<tool_call>{"name": "f", "arguments": "{}"}', ("", "", [("f", "{}")])),
        ('<tool_call>{"arguments": {"name": 1}, "name": "f"}', ("", "", [("f", '{"name": 1}')])),
        (f"[TOOL_CALLS] [{BARE_CALL} , {BARE_CALL}]", ("", "", [CALL, CALL])),
        (f"One moment.{MISTRAL_CALL}{MISTRAL_CALL}", ("", "One moment.", [CALL, CALL])),
        (f"<tool_call>{{oops {HERMES_CALL}", ("", "<tool_call>{oops", [CALL])),
    ],
)
def test_replies_are_split(text, expected):
    assert parse_chunks([text]) == parse_chunks(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        " plain <b>text</b> <tool",
        "<thin",
        "a <think>b</think>",
        f"For example {BARE_CALL}",
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "age": 36}',
        '{"name": ["f"]}',
        "{not json} ",
        "a <tool_call>oops</tool_call>",
        HERMES_CALL[:30],
        HERMES_CALL.replace('"f"', '"unknown"'),
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '{"name": "f", "parameters": {"a": NaN}}',
        '{"name": "f", "arguments": "{\\"a\\": NaN}"}',
        '{"name": "f", "arguments": "{\\"a\\": \\"\\ud800\\"}"}',
        "[TOOL_CALLS]unknown[ARGS]{}",
        "[TOOL_CALLS][]",
    ],
)
def test_malformed_markup_stays_content(text):
    assert parse_chunks([text]) == parse_chunks(text) == ("", text, [])


def test_calls_are_content_without_tools():
    assert parse_chunks([HERMES_CALL], tool_names=()) == ("", HERMES_CALL, [])


def test_segments_are_returned_as_soon_as_they_are_complete():
    parser = OutputParser(ChatFormat(), ["f"])
    assert parser.push("<think>a")[-1][:2] == (SegmentType.REASONING, "a")
    assert parser.push("</think>b")[-1][:2] == (SegmentType.CONTENT, "b")
    assert parser.push(HERMES_CALL)[-1].tool_call[1:] == CALL


def test_results_do_not_depend_on_chunk_boundaries():
    fragments = [HERMES_CALL, BARE_CALL, MISTRAL_CALL, DEEPSEEK_CALL, DEEPSEEK_CALL[:-25]]
    fragments += ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
    fragments += ' \n{}[]",;<a\\'
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(fragments, k=rng.randrange(8)))
        offsets = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
        chunks = [text[start:end] for start, end in zip([0, *offsets], [*offsets, len(text)])]
        options = {
            "tool_names": rng.choice([(), ("f",), ("f",)]),
            "template_call_format": rng.choice(TOOL_CALL_FORMATS),
            "starts_in_reasoning": rng.random() < 0.2,
            "is_continuation": rng.random() < 0.2,
        }
        assert parse_chunks(chunks, **options) == parse_chunks([text], **options), text


@pytest.mark.parametrize(
    ("prefix", "fragment"),
    [
        ("", " "),
        ("<think>a", " "),
        ("", '<tool_call>{"'),
        ('<tool_call>{"', '<tool_call>{\\"'),
        ("", '[TOOL_CALLS][{"a": "'),
        ("", "[TOOL_CALLS]f"),
        ("", "{"),
        ("", BARE_CALL),
    ],
)
def test_the_number_of_reads_is_linear_in_the_text_length(monkeypatch, prefix, fragment):
    read_counts, peek = [], TextReader.peek

    def count_peek(*args):
        read_counts[-1] += 1
        return peek(*args)

    monkeypatch.setattr(TextReader, "peek", count_peek)
    for repeat_count in (100, 400):
        read_counts.append(0)
        parse_chunks(prefix + fragment * repeat_count)
    assert read_counts[1] < 4.2 * read_counts[0]
