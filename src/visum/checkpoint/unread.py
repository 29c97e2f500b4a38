"""Loading fails closed: a key that nothing read is an error if it is known to change the answer, else a warning."""

import re
from collections.abc import Iterator
from typing import Any

from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.model_files import ModelFiles
from visum.checkpoint.settings import Settings

# By the last part of a checkpoint's key, or what follows the prefix of a GGUF one: the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "conv_bias", "use_sliding_window", "use_resampler"), (False,)),
    **dict.fromkeys(("qk_layer_norms", "use_qk_norm", "rope_interleaved", "use_bidirectional_attention"), (False,)),
    **dict.fromkeys(("do_pan_and_scan", "add_cross_attention", "is_encoder_decoder", "alibi"), (False,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "expert_count"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention.clamp_kqv"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.sliding_window", "n_deepstack_layers"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "num_kv_shared_layers", "attention_chunk_size"), (0,)),
    **dict.fromkeys(("partial_rotary_factor", "rope.scale_linear", "rope.scaling.attn_factor"), (1,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (1,)),
    **dict.fromkeys(("mrope_section", "rope.dimension_sections", "rope_scaling", "rope_parameters"), ()),
    **dict.fromkeys(("attention_multiplier", "attention.scale", "query_pre_attn_scalar", "no_rope_layers"), ()),
    **dict.fromkeys(("deepstack_visual_indexes", "pruned_heads"), ([], {})),
    "rope.scaling.yarn_truncate": (True,),
    "rope.scaling.yarn_ext_factor": (1,),
    "language_model_only": (False,),
    "attention.causal": (True,),
    "is_causal": (True,),
    "num_channels": (3,),
    "in_channels": (3,),
}
# Sizes that the tensors' shapes state too, ids that the tokenizer has, generation settings, which have their own
# check, and what concerns only training or transformers itself.
_INERT = re.compile(
    r"""_.* | .*(_token_id|_token_index|_token|dropout|_dropout_prob|_init|_init_scale|dtype|_class|_version)
    | architectures | auto_map | model_type | image_processor_type | feature_extractor_type | transformers\.js_config
    | vocab_size | intermediate_size | projection_dim | projector_hidden_size | feed_forward_length
    | tie_word_embeddings
    | initializer_(range|factor) | use_cache | pretraining_tp | ignore_index | drop_path_rate | name_or_path
    | (use_)?(gradient|reentrant)_checkpointing | neftune_noise_alpha | unsloth_fixed | cache_implementation
    | id2label | label2id | problem_type | finetuning_task | task_specific_params | prefix | is_decoder | torchscript
    | output_(attentions|hidden_states|scores) | return_.* | chunk_size_feed_forward | tie_encoder_decoder
    | tf_legacy_loss | use_bfloat16 | attn_implementation | max_window_layers | vision_use_head
    | do_sample | temperature | top_[kp] | typical_p | (min|max)_length | num_(beams|beam_groups|return_sequences)
    | (repetition|length|diversity)_penalty | (encoder_)?no_repeat_ngram_size | early_stopping | remove_invalid_values
    | bad_words_ids | (begin_)?suppress_tokens | exponential_decay_length_penalty
    | do_convert_rgb | do_pad | (input_)?data_format | device | disable_grouping | default_to_square
    | image_seq_len(gth)? | has_(text|vision|audio)_encoder | has_llava_projector | use_(gelu|silu) | projector_type
    | rope\.scaling\.finetuned""",
    re.VERBOSE,
)


def check_unread_keys(files: ModelFiles, inert: str) -> list[str]:
    """Raise for an unread key that changes the answer, and return the unknown ones. `inert` is the family's own."""
    unknown, top, text = [], files.section("top"), files.section("text")  # the top level can have stale copies
    for settings in _all_settings(files):
        for name in settings.unread():
            if re.fullmatch(inert, name) or (not files.is_gguf and settings is top is not text and name in text):
                continue
            if name in _NEUTRAL:
                settings.require(name, *_NEUTRAL[name])
            elif not _INERT.fullmatch(name):
                unknown.append(settings.full_name(name))
    return list(dict.fromkeys(unknown))


def _all_settings(files: ModelFiles) -> Iterator[Settings]:
    if isinstance(files.source, Checkpoint):
        yield from files.source.config.with_opened_sections()
        yield from files.section("processor").with_opened_sections()
    else:
        yield from (files.section("text"), files.section("vision"))
