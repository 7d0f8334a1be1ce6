"""Renders the templates. HTML and XML are escaped by the template engine, Markdown by its filters."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from toolsoak import __version__
from toolsoak.text import duration, percent, visible

from . import charts

# What GitHub turns into a link or a mention even when it is escaped. A zero-width space after it prevents that.
_LINKED = re.compile(r"@|:(?=//)|www(?=\.)|#(?=\d)", re.IGNORECASE)


def markdown(text: object) -> str:
    """Text that stays text on one line of Markdown, in a table too, and that links or mentions nothing."""
    escaped = re.sub(r"[\\`*_\[\]|~$#!]", lambda match: f"\\{match[0]}", " ".join(str(text).split()))
    inert = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    unlisted = re.sub(r"^(\d*)([-+.)])(?= |-|$)", r"\1\\\2", inert)
    return _LINKED.sub("\\g<0>\u200b", unlisted)


def fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def _printable(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("toolsoak.report"),
        autoescape=select_autoescape(("html", "xml")),
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": markdown, "fenced": fenced, "percent": percent, "duration": duration}
    environment.globals |= {"version": __version__, "margins": charts}
    return environment.get_template(template).render(values)
