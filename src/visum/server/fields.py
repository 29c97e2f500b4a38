"""Fields of other servers and libraries that a route has no option for."""

import logging
from collections.abc import Mapping
from typing import Any

from visum.server.errors import Refusal

# Those that change the answer, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "tools": ([],),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"],),
    "web_search_options": (),
    "moderation": (),
    "instructions": ("",),
    "max_output_tokens": (),
    "previous_response_id": ("",),
    "conversation": ("",),
    # llama-server
    "json_schema": (),
    "grammar": ("",),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "mirostat": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": (),
    "lora": ([],),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "t_max_predict_ms": (-1, 0),
    "grammar_lazy": (False,),
    "preserved_tokens": ([],),
    "echo": (False,),
    "image_min_tokens": (-1,),
    # vLLM
    "chat_template": (),
    "documents": ([],),
    "add_special_tokens": (False,),
    "truncate_prompt_tokens": (),
    "repetition_detection": ({},),
    "min_tokens": (0,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "watermarking": (False,),
    "vllm_xargs": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    # visum's chat route
    "show_schema": (False,),
    # transformers' `generate`
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "bad_words_ids": ([],),
    "suppress_tokens": ([],),
    "stop_strings": ([],),
    # Ollama and Anthropic
    "tfs_z": (1,),
    "container": (),
    "thread": (),
    "compaction": (),
    "mcp_servers": ([],),
    "options": ({},),
    "format": ("",),
    "system": ("", []),
    "stop_sequences": ([],),
}
# The same, for a model that may reason. For any other they change nothing.
_UNSUPPORTED_IN_REASONING: dict[str, tuple[Any, ...]] = {
    "reasoning_format": ("auto", "deepseek"),
    "include_reasoning": (True,),
    "reasoning.exclude": (False,),
    "reasoning_budget_message": ("",),
}
_COUNTERPARTS = {
    "n_cmpl": "n",
    "options": "fields at the top level",
    "preserved_tokens": "skip_special_tokens",
    **dict.fromkeys(("guided_json", "format"), "response_format"),
    **dict.fromkeys(("guided_grammar", "guided_regex", "guided_choice", "allowed_token_ids"), "grammar"),
    "structured_outputs": "response_format or grammar",
    **dict.fromkeys(("bad_words", "bad_words_ids", "suppress_tokens"), "logit_bias"),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("stop_strings", "stop_sequences", "stop_token_ids"), "stop"),
    **dict.fromkeys(("system", "instructions"), "a system message"),
    **dict.fromkeys(("previous_response_id", "conversation", "thread"), "messages, with the whole conversation"),
}
_SWITCHED_OFF_BY = {"tools": "tool_choice", "functions": "function_call"}  # when that is "none"
# Bookkeeping, hints, and the details of features that are refused above.
_INERT = {
    *("model", "user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id", "session_id", "priority"),
    *("keep_alive", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "backend_sampling", "stream_interval"),
    *("xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay", "grammar_triggers"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "length_penalty"),
    *("truncation_side", "spaces_between_special_tokens", "verbosity", "cache_control", "context_management"),
    *("inference_geo", "speed", "max_tool_calls", "truncation", "stream_options", "penalize_newline"),
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "truncate", "shift"),
}
_MOST_WARNINGS = 100


class OtherFields:
    """A field that is known to matter is refused. One that nobody here knows is named in the log, once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def check(self, fields: Mapping[str, Any], *, may_reason: bool = False) -> None:
        unsupported = _UNSUPPORTED | _UNSUPPORTED_IN_REASONING
        for name, value in fields.items():
            if (
                value is None
                or name in _INERT
                or (name in _UNSUPPORTED_IN_REASONING and not may_reason)
                or (name in _SWITCHED_OFF_BY and fields.get(_SWITCHED_OFF_BY[name]) == "none")
            ):
                continue
            if name not in unsupported:
                self._warn(name[:100])
            elif value not in unsupported[name]:
                remedy = f"Use {_COUNTERPARTS[name]}." if name in _COUNTERPARTS else "Leave it out."
                raise Refusal(400, f"this route does not take {name}, which would change the answer. {remedy}", name)

    def _warn(self, name: str) -> None:
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            logging.getLogger("uvicorn.error").warning("A request has the field %r, which visum ignores.", name)
