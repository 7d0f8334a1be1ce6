"""Checks of the text in a message: leaked markup, loops, noise and other requests' markers."""

import re
from collections.abc import Iterator

from . import markers, values
from .degeneration import find_loop, find_noise
from .dsml import scan
from .marks import DSML, symptom_in_value, unasked
from .message import Call, Message
from .request import Ask
from .symptoms import Boundary, Finding, finding, quote

_BROKEN_CHARACTER = re.compile("[\ufffd\ud800-\udfff]")


def _at(symptom: str, detail: str, where: str, span: tuple[int, int], layer: Boundary = Boundary.UNKNOWN) -> Finding:
    return finding(symptom, detail, layer, where=where, offset=span[0], length=span[1] - span[0])


def sense(text: str, where: str, ask: Ask, cut: bool) -> Iterator[Finding]:
    """What is wrong with any text of a response, whatever it was meant to say."""
    label = where.partition(":")[0]
    if markers.PREFIX in text:
        for marker in dict.fromkeys(markers.PATTERN.findall(text)):
            if marker != ask.exchange.marker and (origin := markers.verify(marker)) and not ask.mentions(marker):
                own = markers.verify(ask.exchange.marker or "")
                this = own.request_id if own else ask.exchange.id or "this request"
                detail = f"the {label} of {this} holds {marker}, the marker of request {origin.request_id}"
                yield _at("foreign-text", detail, where, (at := text.index(marker), at + len(marker)))
                break
    if loop := find_loop(text, ask):
        at, period = loop
        yield _at("repetition-loop", f"{label} repeats {quote(text[at : at + period])}", where, (at, at + 3 * period))
    if text.isascii():
        return
    # A cut may fall inside a character.
    broken = _BROKEN_CHARACTER.search(text.rstrip("\ufffd") if cut else text)
    if broken and not ask.holds(broken[0]):
        around = text[max(0, broken.start() - 20) : broken.end() + 20]
        yield _at("replacement-character", f"{label} has a broken character in {quote(around)}", where, broken.span())
    if noise := find_noise(text, ask):
        at, length = noise
        yield _at("garbage-tokens", f"{label} turns into {quote(text[at : at + 80])}", where, (at, at + length))


def leaks_in_reasoning(message: Message, ask: Ask, cut: bool) -> Iterator[Finding]:
    text = message.reasoning
    for match in unasked(text, ask.holds):
        kind = match.lastgroup
        if kind in ("foreign", "bare") and (message.calls or cut):
            continue  # a model may think about its format, so long as the call then comes
        if kind == "think" and match[0] == "<think>" and not text[: match.start()].strip():
            continue
        if cut and kind in ("dsml", "piece") and ">" not in text[match.start() :]:
            return
        symptom = "special-token-leak" if kind in ("special", "think") else "call-in-reasoning"
        yield _at(symptom, f"reasoning holds {quote(match[0])}", "reasoning", match.span())
        return


def leaks_in_content(message: Message, ask: Ask, cut: bool, dialect: str | None) -> Iterator[Finding]:
    text = message.content
    match = next(unasked(text, ask.holds), None)
    if match is None:
        return
    symptom, layer = "markup-in-content", Boundary.UNKNOWN
    if match.lastgroup in ("special", "think"):
        symptom = "special-token-leak" if match.lastgroup == "special" else "reasoning-in-content"
    elif match.lastgroup == "foreign":
        if cut and not message.calls:
            return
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
    """Checks each string of a call; or the text that came, where that is not JSON."""
    where = f"arguments:{number}"
    texts = [call.text] if call.arguments is None else values.strings(call.arguments)
    for text in texts:
        found = list(sense(text, where, ask, cut))
        for match in unasked(text, ask.holds) if leaks else ():
            unfinished = cut and ">" not in text[match.start() :]
            if (symptom := symptom_in_value(match)) and not unfinished:
                found.append(_at(symptom, f"an argument holds {quote(match[0])}", where, match.span()))
                break
        for one in found:
            spot = text[one.offset : one.offset + one.length]
            at = call.text.find(spot)
            yield _at(one.symptom, one.detail, where, (at, at + len(spot)) if at >= 0 else (0, 0))
        if found:
            return
