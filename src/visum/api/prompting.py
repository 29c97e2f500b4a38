"""What front ends ask of a model's template and tokenizer. It is no part of the public interface."""

from visum.api.model import Model
from visum.engine.messages import RAW_MARKER
from visum.engine.options import Options


def can_start_thinking(model: Model, options: Options) -> bool:
    """Whether `think=True` reaches the model. Any other thinks always or never."""
    template = model._template
    effort = "reasoning_effort" in (options.get("template_arguments") or {}) and "reasoning_effort" in template.source
    return model._family.reasoning_markers is not None and (template.switches_thinking or effort)


def without_markers(model: Model, raw_text: str) -> str:
    """A raw prompt's text in which control tokens still count, and `<image>` is only text."""
    return raw_text.replace(RAW_MARKER, model._family.tokenizer.literal(RAW_MARKER, also=(RAW_MARKER,)))
