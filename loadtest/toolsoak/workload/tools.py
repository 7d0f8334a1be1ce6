"""The tools of the built-in cases.

Each parameter has one plain type: vLLM's parsers retype values under unions and `$ref` at any load.
"""

from typing import Any

from .filler import NOUNS

Tool = dict[str, Any]
_STRING, _INTEGER, _BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _tool(name: str, description: str, /, **properties: Any) -> Tool:
    trace = {"type": "string", "description": "Identifies this request in the audit log."}
    function = {"name": name, "description": description, "parameters": _object(**properties, trace_id=trace)}
    return {"type": "function", "function": function}


READ = _tool("read_file", "Read a text file of the repository.", path=_STRING)
WRITE = _tool("write_file", "Create or replace a text file.", path=_STRING, content=_STRING)
SHELL = _tool("run_command", "Run a shell command in the repository.", command=_STRING, timeout_seconds=_INTEGER)
SEARCH = _tool("search_code", "Search the repository for a literal text.", text=_STRING, ignore_case=_BOOLEAN)
EDIT = _tool(
    "edit_file",
    "Replace lines of a file.",
    path=_STRING,
    edits={"type": "array", "items": _object(line=_INTEGER, text=_STRING)},
    options=_object(dry_run=_BOOLEAN, min_similarity={"type": "number"}),
)
REVERT = _tool("revert_commits", "Revert commits by hash.", commits={"type": "array", "items": _STRING})
TICKET = _tool("close_ticket", "Close a ticket in the tracker.", ticket=_STRING)
RECEIPT = _tool("record_receipt", "Record the receipt of a finished command.")
PING = {
    "type": "function",
    "function": {"name": "echo", "description": "Return the text.", "parameters": _object(text=_STRING)},
}

CORE = [READ, WRITE, SHELL, SEARCH]
LOOKUP_NOUNS = NOUNS[:36]
MANY = CORE + [
    _tool(f"get_{noun}", f"Fetch one {noun} from the staging environment.", name=_STRING, verbose=_BOOLEAN)
    for noun in LOOKUP_NOUNS
]
