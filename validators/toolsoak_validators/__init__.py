"""Judges chat completions for DSML integrity and `tool_calls` correctness: bytes in, findings out.

The package does no I/O and starts no threads. See docs/library.md.
"""

from .dsml import DIALECTS, Completion, DsmlScanner, scan
from .exchange import Ending, Exchange, ExpectedCall, Response
from .judge import Judge, judge_exchange
from .judgement import Judgement
from .message import Call, Message
from .symptoms import BOUNDARIES, SYMPTOMS, Boundary, Finding, Outcome

__all__ = [
    "BOUNDARIES",
    "DIALECTS",
    "SYMPTOMS",
    "Boundary",
    "Call",
    "Completion",
    "DsmlScanner",
    "Ending",
    "Exchange",
    "ExpectedCall",
    "Finding",
    "Judge",
    "Judgement",
    "Message",
    "Outcome",
    "Response",
    "judge_exchange",
    "scan",
]
