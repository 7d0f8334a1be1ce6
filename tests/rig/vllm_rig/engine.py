"""The executor that plays scripts instead of running a model, and the scheduler that feeds it."""

import json
import os
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from vllm.logger import init_logger
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from vllm_rig.responder import Context, respond

log = init_logger("vllm.rig")

EOS = 1
THINK = 128821
SETTINGS = json.loads(os.environ.get("VLLMRIG_SETTINGS", "{}"))


@dataclass
class Script:
    context: Context
    tokens: list[int]
    fails: bool = False  # end with an engine error instead of EOS


class WatchedScheduler(Scheduler):
    """vLLM's own scheduler. It only makes itself findable and fails requests on demand."""

    current = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scripts: dict[str, Script] = {}
        WatchedScheduler.current = self

    def _update_request_with_output(self, request, *args, **kwargs):
        tokens, stopped = super()._update_request_with_output(request, *args, **kwargs)
        script = self.scripts.get(request.request_id)
        if script and script.fails and request.num_output_tokens >= len(script.tokens):
            request.status = RequestStatus.FINISHED_ERROR
            stopped = True
        return tokens, stopped


def resolved(value, non_block):
    if not non_block:
        return value
    future = Future()
    future.set_result(value)
    return future


class ScriptedExecutor(Executor):
    def _init_executor(self):
        self.tokenizer = Tokenizer.from_file(str(Path(self.model_config.model) / "tokenizer.json"))
        self.tokens_per_step = SETTINGS.get("tokens_per_step", 1)
        self.step_delay = SETTINGS.get("step_delay", 0.0)
        self.batch: list[str] = []

    # Start-up: describe one tiny attention layer, so that vLLM's block accounting
    # (prefix cache, cache usage, preemption) is real although no memory is allocated.

    def layer_shape(self):
        return {"block_size": self.cache_config.block_size, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}

    def get_kv_cache_specs(self):  # 0.24, 0.27
        from vllm.v1.kv_cache_interface import FullAttentionSpec

        return [{"layers.0.attn": FullAttentionSpec(**self.layer_shape())}]

    def get_kv_cache_layer_configs(self):  # 0.36
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

        layer = KVCacheLayerConfig(FullAttentionManager.config(), AttentionSpec(**self.layer_shape()))
        return [{"layers.0.attn": layer}]

    def initialize_from_config(self, kv_cache_configs):
        pass

    def compile_or_warm_up_model(self):
        return []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False, **_):
        answers = {
            "get_supported_tasks": ("generate",),
            "determine_available_memory": 256 << 20,  # room for about a million tokens
            "get_supported_kv_cache_layouts": ["LBNHC"],
            "extensible_kv_cache_unsupported_reason": "there is no device",
        }
        return resolved([answers.get(method)], non_block)

    def check_health(self):
        pass

    # One engine step. Tokens are chosen in sample_tokens, where the grammar's mask is known.

    def execute_model(self, scheduler_output, non_block=False):
        scripts = WatchedScheduler.current.scripts
        for request_id in scheduler_output.finished_req_ids:
            scripts.pop(request_id, None)
        self.batch = list(scheduler_output.num_scheduled_tokens)
        if self.batch and self.step_delay:
            time.sleep(self.step_delay)
        return resolved(None, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        scheduler = WatchedScheduler.current
        masks = {}
        if grammar_output is not None:
            masks = dict(
                zip(grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask, strict=False)
            )
        sampled = [self.next_tokens(scheduler, scheduler.requests[i], masks.get(i)) for i in self.batch]
        fields = {"req_ids": self.batch, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {request_id: n for n, request_id in enumerate(self.batch)}
        return resolved(ModelRunnerOutput(**fields), non_block)

    def next_tokens(self, scheduler, request, mask):
        if request.num_computed_tokens < request.num_tokens:
            return []  # still in prefill
        script = scheduler.scripts.get(request.request_id)
        if script is None:
            script = scheduler.scripts[request.request_id] = self.open_script(scheduler, request)
        done = request.num_output_tokens
        if mask is None:
            return script.tokens[done : done + self.tokens_per_step] or [EOS]
        return [self.constrained_token(script, done, mask)]

    def open_script(self, scheduler, request):
        context = Context(
            request_id=request.request_id,
            in_flight=len(scheduler.requests),
            thinking=request.prompt_token_ids[-1] == THINK,
            constrained=request.use_structured_output,
        )
        try:
            text = respond(self.decode(request.prompt_token_ids), context, SETTINGS.get("faults"))
        except Exception:
            log.exception("The responder failed; so will request %s", context.request_id)
            return Script(context, [EOS], fails=True)
        return Script(context, [*self.encode(text), EOS])

    def constrained_token(self, script, done, mask):
        """Follow the script while the grammar allows it, then fail the request."""
        if done >= len(script.tokens):
            return EOS
        token = script.tokens[done]
        if mask[token >> 5] >> (token & 31) & 1:
            return token
        said, forbidden = self.decode(script.tokens[:done]), self.decode(script.tokens[done : done + 8])
        log.warning("The grammar of %s forbids %r after %r", script.context.request_id, forbidden, said[-40:])
        script.tokens, script.fails = [*script.tokens[:done], EOS], True
        return EOS

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens):
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)
