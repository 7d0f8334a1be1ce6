"""A strict, incremental reader of raw DSML completions. It reports damage and never repairs it.

    completion = [["<think>"] reasoning "</think>"] content [block] [EOS]
    block      = wrapper invoke+ end-wrapper
    invoke     = <invoke name="…"> parameter* </invoke>  |  <invoke name="…"/>
    parameter  = <parameter name="…" string="true|false"> value </parameter>

White space may stand between tags. The scanner decides nothing about a position until it has `_LOOKAHEAD`
characters beyond it or the text has ended, so the way the text is split cannot change the result.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from . import values
from .limits import MAX_CALLS, LimitError
from .marks import DSML, EOS, MARK, THINK_END, THINK_START, Asked, in_value, marks, nothing_asked
from .message import Call, Message
from .symptoms import Boundary, Finding, finding, quote

_LOOKAHEAD = 512  # more than any tag or mark
_MAX_FINDINGS = 16
_NAME = r'[^"<>\n｜]{1,256}'
_SPACE = re.compile(r"[ \t\r\n]+")


class Dialect(NamedTuple):
    name: str
    wrapper: str
    gap: str = ""  # V4.1 puts a space before every tag name

    def open(self, tag: str) -> str:
        return f"<{DSML}{self.gap}{tag}"

    def close(self, tag: str) -> str:
        return f"</{DSML}{self.gap}{tag}>"


DIALECTS = {
    dialect.name: dialect
    for dialect in (Dialect("v4", "tool_calls"), Dialect("v4.1", "calls", " "), Dialect("v3.2", "function_calls"))
}


class _Tags:
    def __init__(self, dialect: Dialect) -> None:
        self.name = dialect.name
        self.wrapper, self.end_wrapper = dialect.open(dialect.wrapper) + ">", dialect.close(dialect.wrapper)
        self.invoke, self.end_invoke = dialect.open('invoke name="'), dialect.close("invoke")
        self.parameter, self.end_parameter = dialect.open('parameter name="'), dialect.close("parameter")
        space = r"[ \t\r\n]{0,16}"
        self.in_block = re.compile(f'{space}({self.invoke}({_NAME})"( ?/)?>|{self.end_wrapper})')
        self.in_invoke = re.compile(f'{space}({self.parameter}({_NAME})" string="(true|false)">|{self.end_invoke})')
        self.all = (self.wrapper, self.end_wrapper, self.invoke, self.end_invoke, self.parameter, self.end_parameter)


_TAGS = {name: _Tags(dialect) for name, dialect in DIALECTS.items()}
_WRAPPERS = {None: {tags.wrapper: tags for tags in _TAGS.values()}} | {n: {t.wrapper: t} for n, t in _TAGS.items()}


@lru_cache(maxsize=64)
def dialect_of_model(model: str) -> str | None:
    """The dialect that a model's name suggests."""
    match = re.search(r"(?:deepseek.{0,20}?|\bds-?)v(4[._]?1|4|3[._]?2(?!.exp))(?!\d)", model, re.IGNORECASE)
    return match and {"41": "v4.1", "4": "v4", "32": "v3.2"}[re.sub(r"\D", "", match[1])]


class Completion(msgspec.Struct):
    """What the raw text says, as far as it is sound."""

    message: Message
    findings: list[Finding]
    dialect: str | None  # of the block, if one was opened
    complete: bool  # false if the text ends inside the reasoning or the block, or reading stopped at damage
    spans: list[dict[str, tuple[int, int]]]  # for each call, where each parameter's value stands


class DsmlScanner:
    """Feed it a completion in any pieces, then call `finish`.

    `dialect` None accepts any one dialect. `thinking` says whether the text starts inside the reasoning;
    None takes it to do so if `</think>` comes before the block. `asked` excuses marks that the request holds.
    """

    def __init__(
        self, dialect: str | None = None, *, thinking: bool | None = False, asked: Asked = nothing_asked
    ) -> None:
        self._wrappers = _WRAPPERS[dialect]
        self._tags = _TAGS[dialect or "v4"]
        self._thinking, self._asked = thinking, asked
        self._state: Callable[[], bool] | None = self._prose
        self._pending: list[str] = []
        self._waiting = 0
        self._text = ""
        self._base = self._at = self._safe = 0  # offset of _text; position in it; decisions stop here
        self._cut = self._ended = self._opened = False
        self._parts: list[str] = []  # the prose or value being read
        self._parameter = ("", False, 0)  # name, whether it is a string, offset
        self._arguments: dict[str, Any] = {}
        self._message = Message()
        self._spans: list[dict[str, tuple[int, int]]] = []
        self.findings: list[Finding] = []

    def feed(self, text: str) -> None:
        """Findings appear in `findings` within about a thousand characters of the damage."""
        if self._state is not None:
            self._pending.append(text)
            self._waiting += len(text)
            if self._waiting >= _LOOKAHEAD:
                self._advance()

    def finish(self, *, cut: bool = False) -> Completion:
        """`cut` says that a cap, an abort or a broken connection ended the text, so it may stop anywhere."""
        self._cut, self._ended = cut, True
        self._advance()
        state, message = self._state, self._message
        if state == self._prose:
            self._end_prose()
        complete = state == self._after or (state == self._prose and not self._thinking)
        if not complete and not cut and state is not None and self._opened:
            closers = {self._value: self._tags.end_parameter, self._invoke: self._tags.end_invoke}
            self._fail("unclosed-markup", closers.get(state, self._tags.end_wrapper))
        self._state = None
        return Completion(message, self.findings, self._tags.name if self._opened else None, complete, self._spans)

    def _advance(self) -> None:
        read = self._at - 1 if self._at else 0  # a mark may depend on the character before it
        self._text = self._text[read:] + "".join(self._pending)
        self._pending, self._waiting, self._at, self._base = [], 0, self._at - read, self._base + read
        if self._ended:
            self._text = self._text.removesuffix(EOS)
        self._safe = len(self._text) - (0 if self._ended else _LOOKAHEAD)
        while self._state is not None and self._at < self._safe and self._state():
            if len(self.findings) >= _MAX_FINDINGS:
                self._state = None

    def _report(self, symptom: str, detail: str, offset: int, length: int) -> None:
        detail = f"at offset {offset}: {detail}"
        self.findings.append(finding(symptom, detail, Boundary.GENERATION, where="raw", offset=offset, length=length))

    def _fail(self, symptom: str, expected: str) -> bool:
        """Stops reading: what follows damaged markup has no certain meaning."""
        came = self._text[self._at : self._at + 80].partition("\n")[0]
        came = came[: came.find(">") + 1] or came
        detail = f"expected {expected}, got {quote(came) if came else 'the end of the text'}"
        self._report(symptom, detail, self._base + self._at, len(came))
        self._state = None
        return False

    def _take(self, end: int) -> None:
        self._parts.append(self._text[self._at : end])
        self._at = end

    def _end_prose(self) -> None:
        text, self._parts = "".join(self._parts), []
        if self._thinking:
            self._message.reasoning = text
        else:
            self._message.content = text

    def _cut_inside(self, *tags: str) -> bool:
        """Whether the text was cut in the middle of one of these tags. If so, nothing is left to read."""
        if not self._cut or len(self._text) - self._at >= _LOOKAHEAD:
            return False
        rest = self._text[self._at :]
        if any(tag.startswith(rest) or (rest.startswith(tag) and ">" not in rest) for tag in tags):
            self._state = None
            return True
        return False

    # Each state reads one step and returns whether another may follow.

    def _prose(self) -> bool:
        match = MARK.search(self._text, self._at)
        if match is None or match.start() >= self._safe:
            self._take(self._safe)
            return False
        self._take(match.start())
        mark, kind = match[0], match.lastgroup
        opened = self._wrappers.get(mark)
        if mark == THINK_END and self._thinking is not False:
            self._thinking = True
            self._end_prose()
            self._thinking, self._at = False, match.end()
            return True
        if opened and not self._thinking:
            self._end_prose()
            self._tags, self._opened, self._state, self._at = opened, True, self._block, match.end()
            return True
        if mark == THINK_START and self._base + self._at == 0 and self._thinking is not False:
            self._thinking, self._at = True, match.end()  # the prompt left it to the model
            return True
        if (kind in ("foreign", "bare") and self._thinking) or self._asked(mark):
            pass
        elif kind == "special" or (kind == "think" and self._thinking):
            self._report("special-token-leak", f"expected text, got {quote(mark)}", self._base + self._at, len(mark))
        elif kind == "think":
            self._report("reasoning-in-content", f"expected text, got {quote(mark)}", self._base + self._at, len(mark))
        else:
            return self._stray_tag(mark, kind)
        self._take(match.end())
        return True

    def _stray_tag(self, mark: str, kind: str | None) -> bool:
        self._end_prose()
        if self._cut_inside(*self._wrappers, EOS):
            return False
        if self._thinking:
            return self._fail("call-in-reasoning", THINK_END)
        if kind == "foreign":
            return self._fail("markup-in-content", self._tags.wrapper)
        orphan = any(mark.startswith(tags.all[1:]) for tags in self._wrappers.values())
        return self._fail("missing-open-wrapper" if orphan else "misspelt-markup", self._tags.wrapper)

    def _skip_space(self) -> bool:
        """Whether there was any."""
        space = _SPACE.match(self._text, self._at, self._safe)
        self._at = space.end() if space else self._at
        return space is not None

    def _unexpected(self, opener: str, closer: str) -> bool:
        if self._skip_space():
            return True
        if self._cut_inside(opener, closer):
            return False
        text, at = self._text, self._at
        mark = MARK.match(text, at)
        if mark and mark.lastgroup in ("special", "think"):
            symptom = "special-token-leak"
        elif text.startswith(self._tags.all, at) and not text.startswith(opener, at):
            symptom = "unclosed-markup"
        else:
            symptom = "misspelt-markup" if mark or text[at] == "<" else "text-in-markup"
        return self._fail(symptom, f"{opener}…> or {closer}")

    def _block(self) -> bool:
        tags, calls = self._tags, self._message.calls
        if not (match := tags.in_block.match(self._text, self._at)):
            return self._unexpected(tags.invoke, tags.end_wrapper)
        _, name, self_closing = match.groups()
        if len(calls) >= MAX_CALLS if name else not calls:
            self._at = match.start(1)
            if name:
                return self._fail("limit-exceeded", f"at most {MAX_CALLS} calls")
            return self._fail("misspelt-markup", f"{tags.invoke}…>")
        self._at = match.end()
        if name:
            self._arguments = {}
            calls.append(Call(name, {} if self_closing else None))
            self._spans.append({})
        if not self_closing:
            self._state = self._invoke if name else self._after
        return True

    def _invoke(self) -> bool:
        tags = self._tags
        if not (match := tags.in_invoke.match(self._text, self._at)):
            return self._unexpected(tags.parameter, tags.end_invoke)
        tag, name, string = match.groups()
        self._at = end = match.end()
        if not name:
            self._message.calls[-1].arguments, self._state = self._arguments, self._block
            return True
        if name in self._arguments:
            detail = f"expected a new parameter, got {quote(name)} again"
            self._report("duplicate-parameter", detail, self._base + end - len(tag), len(tag))
        self._parameter, self._state = (name, string == "true", self._base + end), self._value
        return True

    def _value(self) -> bool:
        closer = self._tags.end_parameter
        end = self._text.find(closer, self._at)
        closed = 0 <= end < self._safe
        if not closed and not self._ended:
            self._take(self._safe)
            return False
        text = self._text[self._at : end if closed else self._safe]
        if self._parts:
            text, self._parts = "".join([*self._parts, text]), []
        name, is_string, offset = self._parameter
        if not closed and self._cut and (at := text.rfind("<")) >= 0 and closer.startswith(text[at:]):
            text = text[:at]
        if (marks(text) and not self._value_is_plain(text, offset)) or not closed:
            self._at = self._safe
            return False
        self._at, self._state = end + len(closer), self._invoke
        self._spans[-1][name] = (offset, len(text))
        try:
            self._arguments[name] = text if is_string else values.parse(text)
        except ValueError:
            self._arguments[name] = text
            self._report("invalid-arguments-json", f"expected JSON, got {quote(text)}", offset, len(text))
        except LimitError as error:
            self._report("limit-exceeded", str(error), offset, len(text))
            self._state = None
        return True

    def _value_is_plain(self, text: str, offset: int) -> bool:
        for symptom, match in in_value(text, self._asked):
            mark, at = match[0], offset + match.start()
            if match.lastgroup in ("special", "think", "foreign"):
                self._report(symptom, f"expected a value, got {quote(mark)}", at, len(mark))
                if len(self.findings) < _MAX_FINDINGS:
                    continue
                break
            symptom = "unclosed-markup" if mark.startswith(self._tags.all) else symptom
            self._report(symptom, f"expected {self._tags.end_parameter}, got {quote(mark)}", at, len(mark))
            self._state = None
            return False
        return True

    def _after(self) -> bool:
        if self._skip_space():
            return True
        mark = MARK.match(self._text, self._at)
        special = mark is not None and mark.lastgroup == "special"
        return self._fail("special-token-leak" if special else "text-in-markup", "the end of the text")


def scan(
    text: str,
    dialect: str | None = None,
    *,
    thinking: bool | None = False,
    cut: bool = False,
    asked: Asked = nothing_asked,
) -> Completion:
    """Reads a whole completion."""
    scanner = DsmlScanner(dialect, thinking=thinking, asked=asked)
    scanner.feed(text)
    return scanner.finish(cut=cut)
