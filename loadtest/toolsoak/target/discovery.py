"""What a server says about itself, without a chat request."""

import random
from typing import Any

from toolsoak.errors import UsageError
from toolsoak.plan import Server, Settings
from toolsoak.workload import filler
from toolsoak_validators.symptoms import quote

from . import server_metrics
from .client import Answer, Client


def refusal(answer: Answer, url: str, settings: Settings) -> UsageError | None:
    """The error for an answer that no request of ours could get past."""
    if answer.status in (401, 403):
        fix = "Put the key in an environment variable and name that with --api-key-env."
        if settings.api_key_env or "authorization" in settings.header_names:
            fix = f"Check the key{f' in {settings.api_key_env}' if settings.api_key_env else ''}."
        return UsageError(f"{url} refused the credentials (HTTP {answer.status}: {quote(answer.text, 200)}). {fix}")
    if 300 <= answer.status < 400:
        return UsageError(
            f"{url} redirects (HTTP {answer.status}) to {quote(answer.text, 200)}. "
            "toolsoak follows no redirect, so give the final address as --base-url."
        )
    return None


def discover(client: Client, url: str, settings: Settings) -> Server:
    api, models = _models(client, url, settings)
    names = [str(model["id"]) for model in models]
    if settings.model and names and settings.model not in names:
        raise UsageError(f"{url} has no model {settings.model!r}. It serves {quote(names, 300)}; set --model to one.")
    if not settings.model and len({model.get("root") or model["id"] for model in models}) > 1:
        raise UsageError(f"{url} serves several models, {quote(names, 300)}; choose one with --model.")
    name = settings.model or names[0]
    card = next((model for model in models if model["id"] == name), {})
    server = Server(api=api, model=name)
    server.context_length = _positive(card.get("max_model_len")) or _positive(card.get("context_length"))
    if isinstance(card.get("root"), str):
        server.details["model_repository"] = card["root"]
    if isinstance(version := client.try_call(f"{server.root}/version").json().get("version"), str):
        server.version = f"vLLM {version[:60]}" if card.get("owned_by", "vllm") == "vllm" else version[:60]
    elif properties := client.try_call(f"{server.root}/props").json():  # llama.cpp
        server.version = f"llama.cpp {str(properties.get('build_info', ''))[:60]}".strip()
        if isinstance(generation := properties.get("default_generation_settings"), dict):
            server.context_length = _positive(generation.get("n_ctx"))
    server.details |= server_metrics.configuration(client.try_call(f"{server.root}/metrics").text)
    sample = filler.notes(random.Random(0), 20_000)
    if tokens := count_tokens(client, server, {"prompt": sample, "content": sample}):
        server.characters_per_token = min(6.0, max(1.0, len(sample) / tokens))
    return server


def count_tokens(client: Client, server: Server, body: dict[str, Any]) -> int | None:
    answer = client.try_call(f"{server.root}/tokenize", {"model": server.model, **body}).json()
    tokens = answer.get("tokens")
    return _positive(answer.get("count")) or _positive(len(tokens) if isinstance(tokens, list) else None)


def _positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 40 else None


def _models(client: Client, url: str, settings: Settings) -> tuple[str, list[dict[str, Any]]]:
    apis = [url] if url.endswith("/v1") else [f"{url}/v1", url]
    answers = []
    for api in apis:
        answers.append(answer := client.call(f"{api}/models"))
        if error := refusal(answer, api, settings):
            raise error
        listed = answer.json().get("data")
        models = [one for one in listed if isinstance(one, dict) and "id" in one] if isinstance(listed, list) else []
        if models:
            return api, models
    if settings.model:
        return apis[0], []
    raise UsageError(
        f"{apis[0]}/models lists no model (HTTP {answers[0].status}: {quote(answers[0].text, 200)}). "
        "Check that --base-url is an OpenAI-compatible server that has finished starting, or give --model."
    )
