"""Chat formats that several families use, and that --chat-template can name. Each takes a message as one string."""

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
VICUNA = (
    "{% for message in messages %}{{ message.role.upper() + ': ' if message.role != 'system' }}{{ message.content }} "
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
MISTRAL = (
    "{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% elif message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% else %} {{ message.content + eos_token }}{% endif %}{% endfor %}"
)

NAMED_TEMPLATES = {"chatml": CHATML, "vicuna": VICUNA, "mistral-v1": MISTRAL}
