"""The DSML scanner, against DeepSeek's own encoder."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.exchanges import EOS, RUN, SAVE, SPELLING, dsml
from toolsoak_validators import DsmlScanner, scan, values

NAMES = st.from_regex(r"[a-z][a-z0-9_]{0,12}", fullmatch=True)
SNIPPETS = ["<", ">", "</", '"', "\n", " ", "\\", "<b>x</b>", "007", "null", "数据", "🚀", "[DONE]", "|", "pad " * 150]
PLAIN = st.characters(codec="utf-8", exclude_characters="｜")
TEXT = st.lists(st.text(PLAIN, max_size=8) | st.sampled_from(SNIPPETS), max_size=6).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.sampled_from([0.5, -1.25, 1e20]) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3))
CALLS = st.lists(st.tuples(NAMES, st.dictionaries(NAMES, VALUES, max_size=3)), min_size=1, max_size=3)
CUTS = st.lists(st.integers(0, 3000), max_size=12)
TOKEN = re.compile(r'</think>|</|<|｜DSML｜|tool|function|_?calls|invoke|parameter| name| string|="|true|false|"|>')


def rendered(calls, dialect, reasoning=None):
    """What the model writes for these calls, by deepseek-recipe."""
    recipe = pytest.importorskip("deepseek_recipe")
    made = [
        {"id": f"c{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "reasoning_content": reasoning or "", "tool_calls": made},
        *({"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in made),
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    thinking = {"type": "disabled" if reasoning is None else "enabled"}
    request = {"model": "DeepSeek-V4-Pro", "messages": messages, "tools": tools, "thinking": thinking}
    conversation = recipe.ChatCompletionRequest(request).convert(recipe.ConversionOptions()).conversation
    encoding = recipe.DeepseekV4Encoding() if dialect == "v4" else recipe.DeepseekV41Encoding()
    turn = encoding.render_conversation(conversation).prompt.partition("<｜Assistant｜>")[2]
    return turn[: turn.index(EOS) + len(EOS)].removeprefix("</think>" if reasoning is None else "<think>")


def in_pieces(text, cuts, dialect=None, cut=False, **options):
    scanner, edges = DsmlScanner(dialect, **options), [0, *sorted(cuts), len(text) + 3000]
    for start, end in pairwise(edges):
        scanner.feed(text[start:end])
    return scanner.finish(cut=cut)


def assert_reads(completion, calls):
    assert completion.findings == []
    assert completion.complete
    assert values.same([[call.name, call.arguments] for call in completion.message.calls], list(map(list, calls)))


@settings(max_examples=150)
@given(CALLS, st.sampled_from(["v4", "v4.1"]), st.none() | st.just("Let me see; 1 < 2."), CUTS)
def test_what_deepseek_renders_reads_back_at_any_split(calls, dialect, reasoning, cuts):
    text = rendered(calls, dialect, reasoning)
    completion = in_pieces(text, cuts, thinking=reasoning is not None)
    assert_reads(completion, calls)
    assert (completion.dialect, completion.message.reasoning) == (dialect, reasoning or "")
    assert completion == in_pieces(text, range(len(text)), dialect, thinking=reasoning is not None)


@given(CALLS, CUTS)
def test_v32_reads_back(calls, cuts):
    assert_reads(in_pieces(dsml(calls, "v3.2"), cuts, "v3.2"), calls)


def damaged(text):
    """Every way to break one token. What is added beside a name, a value or the prose would belong to that."""
    for token in TOKEN.finditer(text):
        word = token[0]
        ways = {"", word[:-1], word[1:], word.swapcase(), word.replace("｜", "|"), "x"}
        if word not in ("</think>", "<", "</", ">", '="'):
            ways |= {word * 2, f"{word}é"}
        for damage in sorted(ways - {word}):
            yield text[: token.start()] + damage + text[token.end() :]


@settings(max_examples=8)
@given(st.sampled_from(list(SPELLING)), st.sampled_from(["", "a b", "x\n" * 300, 7, [1]]), st.integers(1, 2))
def test_any_one_damaged_structural_token_is_found(dialect, value, count):
    calls = [("f", {"a": value, "b": 2}), ("g", {})][:count]
    text = "Hm.</think>" + dsml(calls, dialect) if dialect == "v3.2" else rendered(calls, dialect, "Hm.")
    variants = list(damaged(text.removesuffix(EOS)))
    assert len(variants) > 200
    assert [variant for variant in variants if not scan(variant, dialect, thinking=True).findings] == []


FRAGMENTS = [*TOKEN.findall(dsml([SAVE])), *dsml([SAVE, RUN]).split("\n"), EOS, "</think>", "<think>", "`", "\n"]
SOUP = st.lists(st.sampled_from([*FRAGMENTS, " " * 505, "y" * 500, "<tool_call>", "<|a_b|>"]) | st.text(max_size=3))


@settings(max_examples=400)
@given(st.integers(0, 300), SOUP.map("".join), CUTS, st.sampled_from([True, False, None]), st.booleans())
def test_the_split_never_changes_the_result_of_any_text(sound, soup, cuts, thinking, cut):
    text = dsml([SAVE])[:sound] + soup
    whole = scan(text, thinking=thinking, cut=cut)
    assert whole == in_pieces(text, cuts, thinking=thinking, cut=cut)
    assert whole == in_pieces(text, range(len(text)), thinking=thinking, cut=cut)


@pytest.mark.parametrize("dialect", SPELLING)
def test_a_cut_excuses_only_what_is_unfinished(dialect):
    text = "Hm.</think>Now." + dsml([SAVE, ("ping", {})], dialect)
    for end in range(len(text)):
        assert scan(text[:end], dialect, thinking=True, cut=True).findings == [], end
        assert scan(text[:end], dialect, thinking=True).findings or "｜" not in text[:end], end
    assert scan(text.replace("invoke", "invok", 1)[:-30], dialect, thinking=True, cut=True).findings


def test_a_finding_says_where_what_was_expected_and_what_came():
    text = "Sure." + dsml([RUN]).replace("tool_calls", "toolcalls", 1)
    (one,) = scan(text, "v4").findings
    assert text[one.offset : one.offset + one.length] == "<｜DSML｜toolcalls>"
    assert one.detail == "at offset 7: expected <｜DSML｜tool_calls>, got '<｜DSML｜toolcalls>'"


def test_findings_come_before_the_text_ends():
    scanner = DsmlScanner()
    scanner.feed(dsml([RUN]).replace("invoke", "invok", 1) + " " * 1100)
    assert [one.symptom for one in scanner.findings] == ["misspelt-markup"]
