"""The chat formats of Qwen's generations, for files that carry none. They render what the published templates do."""

_CONTENT = (
    "{% set seen = namespace(pictures=0) %}"
    "{% macro content_of(message) %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}{% set seen.pictures = seen.pictures + 1 %}"
    "{{ 'Picture ' ~ seen.pictures ~ ': ' if add_vision_id }}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endmacro %}"
)
_TURN = "<|im_start|>{{ message.role }}\n{{ content_of(message) }}<|im_end|>\n"
_ANSWER = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
_NO_TOOLS = "{{ raise_exception('the built-in template takes no tools; give the published one') if tools }}"

QWEN2_VL_CHAT = (
    _CONTENT
    + "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' if messages[0].role != 'system' }}"
    + "{% for message in messages %}"
    + _TURN
    + "{% endfor %}"
    + _ANSWER
)
QWEN3_VL_CHAT = (
    _CONTENT
    + _NO_TOOLS
    + "{% for message in messages %}{% if loop.first or message.role != 'system' %}"
    + _TURN
    + "{% endif %}{% endfor %}"
    + _ANSWER
)
# Only the answers after the last question keep their reasoning.
_QWEN35_TURNS = (
    "{% for message in messages %}{% set text = content_of(message) | trim %}"
    "{% if message.role == 'system' %}"
    "{{ raise_exception('a system message must come first') if not loop.first }}"
    "{{ raise_exception('a system message cannot hold a picture') if seen.pictures }}"
    "{% endif %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% set thought = message.reasoning_content or '' %}"
    "{% if message.reasoning_content is not string and '</think>' in text %}"
    "{% set thought = text.split('</think>')[0].split('<think>')[-1] %}"
    "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    "{% endif %}{{ text }}<|im_end|>\n{% endfor %}"
)


def qwen35_chat(thinks_by_default: bool) -> str:
    off = "enable_thinking is false" if thinks_by_default else "enable_thinking is not true"
    block = "{% if add_generation_prompt %}<think>\n{{ '\\n</think>\\n\\n' if " + off + " }}{% endif %}"
    return _CONTENT + _NO_TOOLS + _QWEN35_TURNS + _ANSWER + block
