"""A checkpoint's generation_config.json, followed as transformers' `generate` follows it.

Each of its keys is applied, refused or known to change nothing. Those that are defaults of an option are read by
`options.with_sampling_defaults`, and the rest here.
"""

import json
import math
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visum.checkpoint.settings import Settings
from visum.engine.options import OWN_OPTIONS, SAMPLING_KEYS, Options, with_sampling_defaults
from visum.errors import ModelError, RequestError
from visum.ops.tensor import Floats

# Keys that visum does not implement, with the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "token_healing": (False,),
    "force_bos_token_to_be_generated": (False,),
} | dict.fromkeys(
    """forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty watermarking_config dola_layers
    constraints force_words_ids max_time""".split(),  # noqa: SIM905
    (),
)
_UNSUPPORTED_SAMPLERS: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}
_COUNTS = ("no_repeat_ngram_size", "min_length", "min_new_tokens", "max_length", "max_new_tokens", "num_beams")
_TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens")
_NESTED_LISTS = ("bad_words_ids", "sequence_bias")  # a GGUF file holds them as JSON text
_APPLIED = {*SAMPLING_KEYS, *_COUNTS, *_TOKEN_LISTS, *_NESTED_LISTS, OWN_OPTIONS}
_APPLIED |= {"do_sample", "eos_token_id", "stop_strings", "penalty_alpha"}
# Bookkeeping, caches, what `generate` returns, the settings of beam search, and speculation, which keeps the answer.
_INERT = """
    transformers_version _from_model_config _commit_hash bos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    prefill_chunk_size continuous_batching_config attn_implementation trust_remote_code chat_format
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate return_legacy_cache
    num_return_sequences renormalize_logits remove_invalid_values
    early_stopping length_penalty num_beam_groups diversity_penalty
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight speculation_type
"""
_OLD_DEFAULT_LENGTH = 20  # older versions of transformers saved this max_length in every file


def check_generation(generation: Settings) -> None:
    """Refuse a key that would change the answer and is not applied, and warn of beams and of unknown keys."""
    for key, neutral in _UNSUPPORTED.items():
        generation.require(key, *neutral)
    beams = generation.integer("num_beams", 1)
    if not generation.flag("do_sample", False) and beams == 1 and generation.number("top_k", 50) > 1:
        generation.require("penalty_alpha", 0)  # contrastive search
    try:
        with_sampling_defaults(Options(temperature=0), generation)
    except RequestError as error:
        raise ModelError(f"{generation.origin}: {error} Correct the file.") from None
    LogitRules(generation, [], 0, ())
    default_limit(generation, 0)

    if beams > 1:
        warnings.warn(
            f"{generation.origin} asks for beam search (num_beams = {beams}). visum follows one beam, so its answer "
            "can differ from transformers'.",
            stacklevel=2,
        )
    known = {*_APPLIED, *_UNSUPPORTED, *_UNSUPPORTED_SAMPLERS, *_INERT.split()}
    unknown = sorted(key for key in generation.values if key in generation and key not in known)
    if unknown and "model_type" not in generation:  # config.json, standing in, also describes the architecture
        warnings.warn(f"{generation.origin}: ignoring the unknown {', '.join(unknown)}.", stacklevel=2)


def generation_metadata(generation: Settings) -> dict[str, Any]:
    """What a converted file keeps under `visum.generation.`, apart from the end tokens."""
    check_generation(generation)
    numbers = ["repetition_penalty"]
    kept: dict[str, Any] = {}
    if generation.flag("do_sample", False):
        kept["do_sample"] = True
        numbers = [*SAMPLING_KEYS, *_UNSUPPORTED_SAMPLERS]
    kept |= {key: generation.number(key) for key in numbers if key in generation}
    kept |= {key: generation.integer(key, minimum=0) for key in _COUNTS if key in generation}
    kept |= {key: list(generation.integers(key)) for key in _TOKEN_LISTS if key in generation}
    kept |= {key: json.dumps(_nested(generation, key)) for key in _NESTED_LISTS if key in generation}
    return kept | ({"stop_strings": generation.values["stop_strings"]} if "stop_strings" in generation else {})


def check_sampler(generation: Settings, options: Options) -> None:
    """The samplers that visum lacks matter only to an answer that is sampled as the checkpoint says."""
    if generation.flag("do_sample", False) and options.get("temperature"):
        for key, neutral in _UNSUPPORTED_SAMPLERS.items():
            if key in generation and generation.values[key] not in neutral:
                raise RequestError(
                    f"{generation.origin} samples with {key} = {generation.values[key]}, which is unsupported. "
                    "Set the temperature to 0, or remove the key."
                )


def default_limit(generation: Settings, prompt_length: int) -> int | None:
    """The most tokens in an answer for which the user gives no limit."""
    total = generation.integer("max_length", _OLD_DEFAULT_LENGTH)
    # transformers refuses a prompt that is past max_length, until the user gives a limit.
    left = total - prompt_length if total != _OLD_DEFAULT_LENGTH and total > prompt_length else None
    return generation.integer("max_new_tokens", left)


class LogitRules:
    """The biases and bans of one answer. Like transformers' logits processors, they see the prompt too."""

    def __init__(
        self, generation: Settings, prompt: Sequence[int], vocabulary: int, end_tokens: Collection[int]
    ) -> None:
        """`prompt` has the model's image token at each image row."""
        self._vocabulary = vocabulary
        self._ends = self._existing(end_tokens)
        self._suppressed = self._existing(generation.integers("suppress_tokens", ()))
        self._suppressed_first = self._existing(generation.integers("begin_suppress_tokens", ()))
        self._ngram = generation.integer("no_repeat_ngram_size", 0, minimum=0)
        self._prompt_length = len(prompt)
        shortest = generation.integer("min_length", 0, minimum=0) - len(prompt)
        self._shortest = generation.integer("min_new_tokens", shortest, minimum=0)

        biases = {_ids(generation, "sequence_bias", ids): bias for ids, bias in _bias_pairs(generation)}
        for word in _nested(generation, "bad_words_ids"):
            ids = _ids(generation, "bad_words_ids", word)
            if len(ids) > 1 or ids[0] not in end_tokens:
                biases[ids] = -math.inf
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}  # by the tokens that must come before
        for ids, bias in biases.items():
            if ids[-1] < vocabulary:
                self._biases.setdefault(ids[:-1], {})[ids[-1]] = bias
        self._prefix_lengths = sorted(set(map(len, self._biases)))

    def __bool__(self) -> bool:
        return bool(self._suppressed or self._suppressed_first or self._ngram or self._biases or self._shortest > 0)

    def apply(self, logits: Floats, sequence: NDArray[np.intp]) -> None:
        """Change the logits that follow `sequence`, which is the prompt and the answer so far."""
        for length in self._prefix_lengths:
            if length <= len(sequence) and (found := self._biases.get(tuple(_last(sequence, length).tolist()))):
                logits[list(found)] += np.array(list(found.values()), np.float32)
        written = len(sequence) - self._prompt_length
        logits[self._suppressed] = -np.inf
        if not written:
            logits[self._suppressed_first] = -np.inf
        if written < self._shortest:
            logits[self._ends] = -np.inf
        if 0 < self._ngram <= len(sequence):
            followers = _followers(sequence, self._ngram - 1)
            logits[followers[followers < self._vocabulary]] = -np.inf

    def _existing(self, tokens: Collection[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self._vocabulary]


def _last(sequence: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    return sequence[len(sequence) - count :]


def _followers(sequence: NDArray[np.intp], length: int) -> NDArray[np.intp]:
    """The token after each earlier occurrence of the sequence's last `length` tokens."""
    starts = np.arange(len(sequence) - length)
    for offset, token in enumerate(_last(sequence, length)):
        starts = starts[sequence[starts + offset] == token]
    return sequence[starts + length]


def _nested(generation: Settings, key: str) -> list[Any]:
    value = generation.values[key] if key in generation else []
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise _malformed(generation, key)
    return value


def _bias_pairs(generation: Settings) -> list[Any]:
    pairs = _nested(generation, "sequence_bias")
    for pair in pairs:
        is_pair = isinstance(pair, list) and len(pair) == 2 and type(pair[1]) in (int, float)
        if not (is_pair and (pair[1] == -math.inf or abs(pair[1]) < 1e30)):
            raise _malformed(generation, "sequence_bias")
    return pairs


def _ids(generation: Settings, key: str, value: Any) -> tuple[int, ...]:
    if not (isinstance(value, list) and value and all(type(token) is int and token >= 0 for token in value)):
        raise _malformed(generation, key)
    return tuple(value)


def _malformed(generation: Settings, key: str) -> ModelError:
    shape = "[[token id, ...], bias] pairs" if key == "sequence_bias" else "lists of token ids"
    return ModelError(f"{generation.origin}: {key} must be a list of {shape}. Correct it.")
