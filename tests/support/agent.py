"""A running `toolsoak proxy`, and a small agent to put in front of it."""

import contextlib
import json
import signal
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from . import cli

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}},
        },
    }
]


def first_turn(path="a.py", stream=False):
    calls = json.dumps([{"name": "read_file", "arguments": {"path": path, "lines": 3}}], ensure_ascii=False)
    return {
        "model": "deepseek-v4",
        "messages": [{"role": "user", "content": f"Make exactly these tool calls: {calls}"}],
        "tools": TOOLS,
        "stream": stream,
        "chat_template_kwargs": {"thinking": True},
    }


def result_of(message):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "print(1)"}


@dataclass
class Proxy:
    url: str
    folder: Path
    process: object
    client: httpx.Client

    def chat(self, request, **options):
        return self.client.post("/v1/chat/completions", json=request, **options)

    def two_turns(self, resend=lambda message: [message, result_of(message)], path="a.py"):
        """`resend` makes the messages that follow the user's from the one that was returned."""
        request = first_turn(path)
        message = self.chat(request).json()["choices"][0]["message"]
        return self.chat(request | {"messages": [*request["messages"], *resend(message)]})

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        out = self.process.communicate(timeout=120)[0]
        assert "Traceback" not in out, out
        return cli.Done(self.process.returncode, out, "")

    def findings(self):
        """Of each chat completion, once the proxy has stopped."""
        return [line["context"]["findings"] for line in cli.lines(self.folder / "recording.jsonl")]


@contextlib.contextmanager
def proxy(upstream, folder, *args, env=None):
    command = [*cli.COMMAND, "proxy", "--base-url", upstream, "--port", 0, "--out", folder, *args]
    with cli.started(command, {"COLUMNS": "1000"} | (env or {})) as process:
        url = process.stdout.readline().split()[-1]
        with httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120) as client:
            yield Proxy(url, folder, process, client)


def sdk_loop(url, stream):
    """Two turns with the official SDK. Returns the call's arguments and the final words."""
    request = first_turn("src/重要.py")
    options = {"model": request["model"], "tools": TOOLS, "extra_body": {"chat_template_kwargs": {"thinking": True}}}
    with openai.OpenAI(base_url=url, api_key="unused-by-the-server", http_client=httpx.Client(trust_env=False)) as sdk:

        def ask(messages):
            if not stream:
                return sdk.chat.completions.create(messages=messages, **options).choices[0].message
            with sdk.chat.completions.stream(messages=messages, **options) as events:
                return events.get_final_completion().choices[0].message

        message = ask(request["messages"])
        reply = ask([*request["messages"], message, result_of(message.model_dump())])
    return json.loads(message.tool_calls[0].function.arguments), reply.content
