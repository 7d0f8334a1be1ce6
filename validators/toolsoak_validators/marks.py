"""Finds control markup in text that should hold none."""

import re
from collections.abc import Callable, Iterator

#: Says whether the request itself holds a text. What was asked for is no leak.
Asked = Callable[[str], bool]

DSML = "｜DSML｜"
EOS = "<｜end▁of▁sentence｜>"
THINK_END = "</think>"

#: No match is longer than 300 characters. The first-character test lets the engine skip plain text quickly.
MARK = re.compile(
    r"""(?=[<｜|\[])(?:
      (?P<dsml>(?:</?[ ]?)?[｜|]{1,3}[ ]?DSML(?:[ ]?[｜|]{1,3}(?:[ ]?[a-z_]{1,30}(?:[ ][^<>\n]{0,200})?/?>)?|\b))
    | (?P<think></?think>)
    | (?P<foreign></?tool_call>|<function=[\w.-]{1,80}>|\[TOOL_CALLS\]|<[｜|](?:tool[▁_]|python_tag)[\w▁]{0,40}[｜|]>
        |</?minimax:tool_call>|<arg_(?:key|value)>)
    | (?P<special><[｜|][\w▁]{2,40}[｜|]>)
    | (?P<piece></?｜)
    | (?P<typed><parameter[ ]name="[^"<>\n]{0,120}"[ ]string="(?:true|false)">)
    | (?P<bare><invoke[ ]name="[^"<>\n]{0,120}">|</?(?:tool|function)_calls>)
    )""",
    re.VERBOSE,
)


def nothing_asked(_: str) -> bool:
    return False


def unasked(text: str, asked: Asked) -> Iterator[re.Match[str]]:
    """The marks in a text that the request does not hold. Each match's `lastgroup` is its kind."""
    if "<" in text or "DSML" in text or "[TOOL" in text:
        for match in MARK.finditer(text):
            if not asked(match[0]):
                yield match


def symptom_in_value(match: re.Match[str]) -> str | None:
    """What a mark means inside an argument, where XML of the user's own is ordinary."""
    if match.lastgroup == "special" or (match.lastgroup == "foreign" and match[0][1] in "｜|"):
        return "special-token-leak"
    return "markup-in-arguments" if match.lastgroup in ("dsml", "piece", "typed", "think") else None
