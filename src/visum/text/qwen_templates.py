"""The chat formats of Qwen's generations, for files that carry none. They render what the published templates do."""

_CONTENT = (
    "{% set seen = namespace(pictures=0, videos=0) %}"
    "{% macro content_of(message) %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}{% set seen.pictures = seen.pictures + 1 %}"
    "{{ 'Picture ' ~ seen.pictures ~ ': ' if add_vision_id }}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}{% set seen.videos = seen.videos + 1 %}"
    "{{ 'Video ' ~ seen.videos ~ ': ' if add_vision_id }}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endmacro %}"
)
_TURN = "<|im_start|>{{ message.role }}\n{{ content_of(message) }}<|im_end|>\n"
_ANSWER = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
_TOOL_LIST = "<tools>\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools>\n\n"
# Results that follow one another share a user's turn.
_RESULT = (
    "{{ '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}\n<tool_response>\n{{ text }}\n"
    "</tool_response>{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
)

QWEN2_VL_CHAT = (
    _CONTENT
    + "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' if messages[0].role != 'system' }}"
    + "{% for message in messages %}"
    + _TURN
    + "{% endfor %}"
    + _ANSWER
)
_QWEN3_VL_SYSTEM = (
    "{% if tools or messages[0].role == 'system' %}<|im_start|>system\n"
    "{{ content_of(messages[0]) ~ ('\\n\\n' if tools else '') if messages[0].role == 'system' }}"
    "{% if tools %}# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n"
    + _TOOL_LIST
    + "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>{% endif %}'
    "<|im_end|>\n{% endif %}"
)
_QWEN3_VL_TURNS = (
    "{% for message in messages %}{% if message.role != 'system' %}{% set text = content_of(message) %}"
    "{% if message.role == 'tool' %}" + _RESULT + "{% else %}<|im_start|>{{ message.role }}\n{{ text }}"
    "{% for call in message.tool_calls %}{{ '\\n' if text or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endif %}{% endif %}{% endfor %}"
)
QWEN3_VL_CHAT = _CONTENT + _QWEN3_VL_SYSTEM + _QWEN3_VL_TURNS + _ANSWER
_QWEN35_TOOLS = (
    "# Tools\n\nYou have access to the following functions:\n\n"
    + _TOOL_LIST
    + "If you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
    "<tool_call>\n<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
    "<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\nmultiple lines\n"
    "</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n"
    "- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested within "
    "<tool_call></tool_call> XML tags\n- Required parameters MUST be specified\n"
    "- You may provide optional reasoning for your function call in natural language BEFORE the function call, but NOT "
    "after\n- If there is no function call available, answer the question like normal with your current knowledge and "
    "do not tell the user about function calls\n</IMPORTANT>"
)
_QWEN35_SYSTEM = (
    "{% set system = content_of(messages[0]) | trim if messages[0].role == 'system' else '' %}"
    "{{ raise_exception('a system message cannot hold a picture') if seen.pictures or seen.videos }}"
    "{% if tools or messages[0].role == 'system' %}<|im_start|>system\n{% if tools %}"
    + _QWEN35_TOOLS
    + "{{ '\\n\\n' if system }}{% endif %}{{ system }}<|im_end|>\n{% endif %}"
)
_QWEN35_CALLS = (
    "{% for call in message.tool_calls %}{{ '\\n' if not loop.first else '\\n\\n' if text }}"
    "<tool_call>\n<function={{ call.function.name }}>\n{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
)
# Only the answers after the last question keep their reasoning.
_QWEN35_TURNS = (
    "{% for message in messages %}{% set text = content_of(message) | trim %}"
    "{% if message.role == 'system' %}"
    "{{ raise_exception('a system message must come first') if not loop.first }}"
    "{% elif message.role == 'tool' %}" + _RESULT + "{% else %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% set thought = message.reasoning_content or '' %}"
    "{% if message.reasoning_content is not string and '</think>' in text %}"
    "{% set thought = text.split('</think>')[0].split('<think>')[-1] %}"
    "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    "{% endif %}{{ text }}" + _QWEN35_CALLS + "<|im_end|>\n{% endif %}{% endfor %}"
)


def qwen35_chat(thinks_by_default: bool) -> str:
    off = "enable_thinking is false" if thinks_by_default else "enable_thinking is not true"
    block = "{% if add_generation_prompt %}<think>\n{{ '\\n</think>\\n\\n' if " + off + " }}{% endif %}"
    return _CONTENT + _QWEN35_SYSTEM + _QWEN35_TURNS + _ANSWER + block
