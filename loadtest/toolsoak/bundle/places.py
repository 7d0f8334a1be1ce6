"""Removes keys, hosts and paths from text that otherwise stays readable: flags, versions and a server's errors."""

import re
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from toolsoak.plan import Plan

REMOVED = "[removed]"
_SECRET_NAME = r"(?:api[-_]?key|(?<![a-z])(?:key|token)|secret|password|passwd|credentials?|authorization)"
_KEYS = re.compile(
    rf"(?P<name>{_SECRET_NAME}[\"']?(?:\s*[=:]\s*|(?<=key) +|(?<=-token) +)[\"']?|\bbearer +)(?:bearer +)?[^\s\"',]+"
    r"|\b(?:sk|hf|ghp|xox[bp])[-_][\w*-]{8,}|(?<=://)[^\s/@]{1,300}(?=@)",
    re.IGNORECASE,
)
_PLACES = re.compile(
    r"[a-z][a-z0-9+]{1,10}://[^\s\"'\\]+|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b|\b[a-z][\w.-]{0,200}:\d{2,5}\b"
    r"|\b(?:[a-z0-9-]{1,63}\.){1,8}(?:com|net|org|io|ai|dev|cloud|corp|local|internal|lan|svc|example|[a-z]{2})\b(?!\.\w)"
    r"|\b[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){3,7}\b|\b[0-9a-f]{1,4}::[0-9a-f]{1,4}\b"
    r"|(?<![\w<｜/])(?:~|\.{1,2})?(?:/[\w.@+-]+)+|\b[A-Z]:\\[^\s\"]+"
    r"|(?:(?<=host[ =])|(?<=addr[ =])|(?<=address[ =]))(?<![^-_]host )[^\s\"]+",
    re.IGNORECASE,
)


def names_a_secret(name: str) -> bool:
    return bool(re.search(f"{_SECRET_NAME}$", name, re.IGNORECASE))


def model_name(name: str) -> str:
    """A hub name stays; of a path or URL only the last part does."""
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.:-]+)?", name) else PurePosixPath(name.replace("\\", "/")).name


class Places:
    def __init__(self, plan: Plan) -> None:
        """The run's own hosts are known by name, so they go even where they look like any other word."""
        hosts = sorted({urlsplit(server.api).hostname or "localhost" for server in plan.servers}, key=len, reverse=True)
        self._hosts = re.compile(rf"(?<![\w.-])(?:{'|'.join(map(re.escape, hosts))})(?![\w-])", re.IGNORECASE)

    def remove(self, text: str, *, keys_only: bool = False) -> str:
        text = _KEYS.sub(lambda match: (match["name"] or "") + REMOVED, text)
        return text if keys_only else self._hosts.sub(REMOVED, _PLACES.sub(REMOVED, text))
