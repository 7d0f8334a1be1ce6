"""Builds exchanges for the judge, with no help from the code under test."""

import json

import msgspec

from toolsoak_validators import Exchange, judge_exchange

EOS = "<｜end▁of▁sentence｜>"
SPELLING = {"v4": ("", "tool_calls"), "v4.1": (" ", "calls"), "v3.2": ("", "function_calls")}
MODELS = {"v4": "deepseek-ai/DeepSeek-V4-Flash", "v4.1": "deepseek-ai/DeepSeek-V4.1", "v3.2": "DeepSeek-V3.2"}


def tool(name, required=(), **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("save", ["text"], text="string", lines="integer", force="boolean", tags="array"),
    tool("run", ["command"], command="string"),
    tool("ping"),
]
SAVE = ("save", {"text": "Oil the chain.", "lines": 3})
RUN = ("run", {"command": "make lint"})


def dsml(calls, dialect="v4"):
    gap, wrapper = SPELLING[dialect]
    mark = f"｜DSML｜{gap}"
    lines = [f"\n\n<{mark}{wrapper}>"]
    for name, arguments in calls:
        lines.append(f'<{mark}invoke name="{name}">')
        for key, value in arguments.items():
            string = isinstance(value, str)
            text = value if string else json.dumps(value, ensure_ascii=False)
            lines.append(f'<{mark}parameter name="{key}" string="{json.dumps(string)}">{text}</{mark}parameter>')
        lines.append(f"</{mark}invoke>")
    return "\n".join([*lines, f"</{mark}{wrapper}>"])


def chunk(delta=None, finish=None, **more):
    return {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **more}


def piece(index=0, id=None, name=None, arguments=None):
    return chunk({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}\n\n" for e in events)


def _text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def body(calls=(), content="", reasoning="", finish=None, step=5, tokens=None):
    """A stream with `step` characters in each delta; not streamed if `step` is 0."""
    finish = finish or ("tool_calls" if calls else "stop")
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": tokens}} if tokens else {}
    if not step:
        made = [
            {"id": f"call-{at}", "type": "function", "function": {"name": name, "arguments": _text(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        message = {"role": "assistant", "content": content or None, "reasoning": reasoning or None, "tool_calls": made}
        return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": finish}], **usage})

    def parts(text):
        return [text[at : at + step] for at in range(0, len(text), step)]

    events = [chunk({"role": "assistant", "content": ""})]
    events += [chunk({"reasoning_content": part}) for part in parts(reasoning)]
    events += [chunk({"content": part}) for part in parts(content)]
    for at, (name, arguments) in enumerate(calls):
        events += [piece(at, f"call-{at}", name), *(piece(at, arguments=part) for part in parts(_text(arguments)))]
    return sse(*events, chunk(finish=finish), *([{"choices": [], **usage}] if usage else []), "[DONE]")


def record(text, prompt="Do the next step.", due=None, raw=None, request=None, response=None, **more):
    """An exchange as a file holds it."""
    streamed = not text.lstrip().startswith("{")
    asked = {"model": MODELS["v4"], "messages": [{"role": "user", "content": prompt}], "tools": TOOLS}
    kind = "text/event-stream" if streamed else "application/json"
    return {
        "request": asked | {"stream": streamed} | (request or {}),
        "expected_calls": None if due is None else [{"name": name, "arguments": values} for name, values in due],
        "raw": raw,
        "response": {"status": 200, "content_type": kind, "body": text} | (response or {}),
        **more,
    }


def judged(line):
    return judge_exchange(msgspec.convert(line, Exchange))


def judge(text, **options):
    return judged(record(text, **options))


def verdict(judgement):
    """The outcome, and the deciding finding's symptom and boundary."""
    first = judgement.findings[:1]
    return " ".join([judgement.outcome, *(f"{one.symptom} {one.boundary}" for one in first)])


def symptoms(judgement):
    return {one.symptom for one in judgement.findings}
