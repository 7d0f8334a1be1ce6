"""The few of vLLM's own metrics that explain a fault: how full and how busy the server was."""

from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

#: Our short name for each series.
SERIES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_cache",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
}
_LARGEST = 1e18  # no count is larger, and sums of such values stay finite
_CACHE_FLAGS = ("block_size", "cache_dtype", "enable_prefix_caching", "kv_offloading_backend")


def _samples(text: str, prefixes: tuple[str, ...]) -> Iterator[Sample]:
    for line in text.split("\n"):
        if line.startswith(prefixes):
            try:
                for family in text_string_to_metric_families(line + "\n"):
                    yield from family.samples
            except (ValueError, IndexError, OverflowError):
                continue


def read(text: str) -> dict[str, float]:
    """Each series summed over the engines; the fullest cache for the KV cache."""
    found: dict[str, float] = {}
    for sample in _samples(text, tuple(SERIES)):
        if (name := SERIES.get(sample.name)) and 0 <= sample.value < _LARGEST:
            before = found.get(name, 0.0)
            found[name] = max(before, sample.value) if name == "kv_cache" else before + sample.value
    return found


def configuration(text: str) -> dict[str, str]:
    """The runtime flags that vLLM's metrics give away."""
    flags: dict[str, str] = {}
    for sample in _samples(text, ("vllm:cache_config_info",)):
        flags |= {name: sample.labels[name][:80] for name in _CACHE_FLAGS if name in sample.labels}
    if series := read(text):
        flags["speculative_decoding"] = "on" if "draft_tokens" in series else "off"
    return flags
