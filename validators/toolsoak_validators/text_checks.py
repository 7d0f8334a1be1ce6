"""Checks of the text in a message: leaked markup, loops, noise and other requests' markers."""

import re
from collections.abc import Iterator

from . import markers, values
from .dsml import scan
from .loops import SHORTEST, find_loop
from .marks import DSML, THINK_START, in_value, marks
from .message import Call, Message
from .noise import find_noise
from .request import Ask
from .symptoms import Boundary, Finding, finding, quote

_BROKEN_CHARACTER = re.compile("[\ufffd\ud800-\udfff]")
_CONTROLS = bytes([*range(7), *range(14, 27)])  # not those of terminal output: bell, backspace, escape
_CONTROL = re.compile(f"[{_CONTROLS.decode()}]")
_TAG_TAIL = re.compile(r"\s*(?:(?:tool|function)?_calls|invoke)>")
_MANY_STRINGS = 128


def _at(symptom: str, detail: str, where: str, span: tuple[int, int], layer: Boundary = Boundary.UNKNOWN) -> Finding:
    return finding(symptom, detail, layer, where=where, offset=span[0], length=span[1] - span[0])


def foreign_text(text: str, where: str, ask: Ask) -> list[Finding]:
    """The first marker of another request. No model can guess one."""
    if markers.PREFIX in text:
        for match in markers.PATTERN.finditer(text):
            marker = match[0]
            if marker != ask.exchange.marker and (origin := markers.verify(marker)) and marker not in ask.markers:
                own = markers.verify(ask.exchange.marker or "")
                this = own.request_id if own else ask.exchange.id or "this request"
                label = where.partition(":")[0] or "response"
                detail = f"the {label} of {this} holds {marker}, the marker of request {origin.request_id}"
                return [_at("foreign-text", detail, where, match.span())]
    return []


def sense(text: str, where: str, ask: Ask, cut: bool) -> list[Finding]:
    """What is wrong with the reasoning or the content, whatever it was meant to say."""
    found = foreign_text(text, where, ask)
    if len(text) >= SHORTEST:
        found += _loop(text, where, find_loop(text, ask, cut=cut, prose=True))
    if not text.isascii():
        found += _characters(text, where, ask, cut)
    data = text.encode(errors="replace")
    if len(data.translate(None, _CONTROLS)) != len(data) and not ask.matches(_CONTROL):
        control = next(_CONTROL.finditer(text))
        if not ask.holds(control[0]):
            found.append(_at("garbage-tokens", f"{where} holds {quote(control[0])}", where, control.span()))
    return found


def _loop(text: str, where: str, loop: tuple[int, int] | None) -> list[Finding]:
    if loop is None:
        return []
    at, period = loop
    detail = f"{quote(text[at : at + period])} repeats in the {where.partition(':')[0]}"
    return [_at("repetition-loop", detail, where, (at, at + 3 * period))]


def _characters(text: str, where: str, ask: Ask, cut: bool) -> Iterator[Finding]:
    label = where.partition(":")[0]
    # A cut may fall inside a character.
    broken = _BROKEN_CHARACTER.search(text.rstrip("\ufffd") if cut else text)
    if broken and not ask.holds(broken[0]):
        around = text[max(0, broken.start() - 20) : broken.end() + 20]
        yield _at("replacement-character", f"a broken character in the {label}: {quote(around)}", where, broken.span())
    if noise := find_noise(text, ask, thought=where == "reasoning"):
        at, length = noise
        around = text[max(0, at - 20) : at + 60]
        yield _at("garbage-tokens", f"noise in the {label}: {quote(around)}", where, (at, at + length))


def leaks_in_reasoning(message: Message, ask: Ask, cut: bool) -> Iterator[Finding]:
    text = message.reasoning
    for match in marks(text):
        kind = match.lastgroup
        # A model may think about a format, so long as it does not leave its call there.
        if kind in ("foreign", "bare") and (message.calls or cut or (message.content and not _names_tool(match, ask))):
            continue
        if (match[0] == THINK_START and match.start() < 4 and not text[: match.start()].strip()) or ask.holds(match[0]):
            continue
        if cut and kind in ("dsml", "piece") and ">" not in text[match.start() :]:
            return
        symptom = "special-token-leak" if kind in ("special", "think") else "call-in-reasoning"
        yield _at(symptom, f"reasoning holds {quote(match[0])}", "reasoning", match.span())
        return


def _names_tool(match: re.Match[str], ask: Ask) -> bool:
    words = re.findall(r"[\w.-]+", match.string[match.start() : match.end() + 60])
    return not ask.schemas.keys().isdisjoint(words)


def leaks_in_content(message: Message, ask: Ask, cut: bool, dialect: str | None) -> Iterator[Finding]:
    text = message.content
    match = next((match for match in marks(text) if not ask.holds(match[0])), None)
    if match is None:
        # What is left of a tag whose start the parser took.
        if ">" in text and (tail := _TAG_TAIL.match(text)):
            yield _at("markup-in-content", f"content starts with {quote(tail[0])}", "content", tail.span())
        return
    symptom, layer = "markup-in-content", Boundary.UNKNOWN
    if match.lastgroup in ("special", "think"):
        symptom = "special-token-leak" if match.lastgroup == "special" else "reasoning-in-content"
    elif match.lastgroup == "foreign":
        if cut and not message.calls and not dialect:
            return  # the model's own markup, which its parser could not finish
    else:
        leaked = scan(text, dialect, cut=cut, asked=ask.holds)
        if cut and not leaked.findings and not leaked.complete:
            return  # a parser hands over the block that it could not finish
        if leaked.findings and not message.calls:
            symptom = leaked.findings[0].symptom
            # A parser may drop a tag, but it does not spell a whole one anew.
            if symptom == "misspelt-markup" and DSML in match[0] and match[0].endswith(">"):
                layer = Boundary.GENERATION
    yield _at(symptom, f"content holds {quote(match[0])}", "content", match.span(), layer)


def in_arguments(call: Call, number: int, ask: Ask, cut: bool, leaks: bool) -> Iterator[Finding]:
    """Checks the strings of a call; or the text that came, where that is not JSON."""
    where = f"arguments:{number}"
    texts = [call.text] if call.arguments is None else list(values.strings(call.arguments))
    joined = "\n".join(texts)
    found = [(joined, one) for one in foreign_text(joined, where, ask)]
    for text in texts:
        if len(text) >= SHORTEST and (loop := find_loop(text, ask, cut=cut, prose=False)):
            found += [(text, one) for one in _loop(text, where, loop)]
            break
    if len(texts) > _MANY_STRINGS:  # one item of an array, over and over
        loop = find_loop(call.text, ask, cut=False, prose=False, kind="filler in prose")
        found += [(call.text, one) for one in _loop(call.text, where, loop)]
    if not joined.isascii():
        found += [(joined, one) for one in _characters(joined, where, ask, cut)]
    for symptom, match in in_value(joined, ask.holds) if leaks else ():
        if not cut or ">" in joined[match.start() :]:
            found.append((joined, _at(symptom, f"an argument holds {quote(match[0])}", where, match.span())))
        break
    for text, one in found:
        spot = text[one.offset : one.offset + one.length]
        at = call.text.find(spot)
        yield _at(one.symptom, one.detail, where, (at, at + len(spot)) if at >= 0 else (0, 0))
