"""Finds control markup in text that should hold none."""

import re
from collections.abc import Callable, Iterable, Iterator

#: Says whether the request itself holds a text. What was asked for is no leak.
Asked = Callable[[str], bool]

DSML = "｜DSML｜"
EOS = "<｜end▁of▁sentence｜>"
THINK_START, THINK_END = "<think>", "</think>"

#: No match is longer than 300 characters. The first-character test lets the engine skip plain text quickly.
#: Markup that is not DeepSeek's own is no mark after a backtick: there a model only names it.
MARK = re.compile(
    r"""(?=[<｜D\[])(?:
      (?P<dsml>(?:</?[ ]?[｜|│]{1,3}[ ]?DSML|(?:</?)?DSML(?=｜)|</?DSML(?=\|)|｜{1,3}[ ]?DSML)
        (?:[ ]?[｜|│]{1,3}(?:[ ]?[a-z_]{1,30}(?:[ ][^<>\n]{0,200})?/?>)?)?)
    | (?P<think></think>|(?<!`)<think>)
    | (?P<foreign><｜tool▁[\w▁]{0,40}｜>|(?<!`)(?:
        </?(?:(?:minimax|seed):|longcat_)?tool_call>|<(?:tool_call|tool_use|function_call)(?:[ ]name="[\w.-]{1,80}")?>
        |<(?:function|parameter)=[\w.-]{1,80}>|\[TOOL_(?:CALLS|REQUEST)\]|<TOOLCALL>|<arg_(?:key|value)>
        |<\|(?:tool[▁_]|python_tag)[\w▁]{0,40}\|?>))
    | (?P<special><｜[\w▁]{2,40}[｜|]>|(?<!`)(?:<\|[\w▁]{2,40}[｜|]>|<(?:start|end)_of_turn>|\[/?INST\]))
    | (?P<piece></?｜)
    | (?P<typed><parameter[ ]name="[^"<>\n]{0,120}"[ ]string="(?:true|false)">)
    | (?P<bare>(?<!`)(?:<invoke[ ]name="[^"<>\n]{0,120}">|</invoke>|</?(?:tool|function)_?calls>))
    )""",
    re.VERBOSE,
)


def nothing_asked(_: str) -> bool:
    return False


def marks(text: str) -> Iterable[re.Match[str]]:
    """Each match's `lastgroup` is its kind."""
    return MARK.finditer(text) if "<" in text or "DSML" in text or "[" in text else ()


def in_value(text: str, asked: Asked) -> Iterator[tuple[str, re.Match[str]]]:
    """The marks that nobody asked for in an argument, where XML of the user's own is ordinary, with their symptoms."""
    for match in marks(text):
        kind = match.lastgroup
        token = kind == "special" or (kind == "foreign" and match[0][1] in "｜|")
        if (token or kind not in ("foreign", "bare")) and not asked(match[0]):
            yield "special-token-leak" if token else "markup-in-arguments", match
