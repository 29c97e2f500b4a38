import json
from datetime import datetime

import pytest

from visum.errors import ModelError, RequestError
from visum.text.template import ChatTemplate, read_template

MESSAGES = [{"role": "user", "content": "é <b>"}, {"role": "assistant", "content": "yes"}]


def render(source, **options):
    return ChatTemplate(source, "model.gguf").render(MESSAGES, bos_token="<s>", eos_token="</s>", **options)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}\n  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n", "<s>\nuser\n"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é <b>"}'),
        ("{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}", "12"),
        ("{{ '-' * 3 + eos_token }}{{ 2 ** 5 * 2 + 1 }}{{ range(3) | list }}", "---</s>65[0, 1, 2]"),
        ("{{ tools is none }} {{ add_generation_prompt }}", "True True"),
    ],
)
def test_renders_with_the_settings_of_transformers(source, expected):
    assert render(source) == expected


def test_generation_prompt_and_date():
    assert render("{{ add_generation_prompt }}", add_generation_prompt=False) == "False"
    assert datetime.now().year <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_a_refusal_is_the_requests_fault():
    with pytest.raises(RequestError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}",
        "{{ 1 + 'a' }}",
        "{{ missing.role }}",
        "{% include 'other' %}",
        "{{ messages.append(1) }}",
        "{{ range(10 ** 9) | list }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set line = 'a' * 10000 %}{% for a in range(99999) %}{{ line }}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for a in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_broken_and_runaway_templates(source):
    with pytest.raises(ModelError, match=r"model\.gguf"):
        render(source)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}", True),
        ("{% for p in m.content %}{{ p.text }}{% endfor %}", False),
        ("{{ m.content }}", False),
        ("{{ m.content | tojson }}", False),
        ("{{ 'user: ' + m.content }}", False),
        ("{{ raise_exception('strings only') }}", False),
    ],
)
def test_takes_parts(body, expected):
    assert ChatTemplate("{% for m in messages %}" + body + "{% endfor %}", "t").takes_parts is expected


@pytest.mark.parametrize("written", ["<|vision_start|><|image_pad|><|vision_end|>", "<start_of_image>", "<image>\n"])
def test_what_a_template_writes_for_a_picture(written):
    body = "{% for p in m.content %}{{ p.text | trim if p.type == 'text' else " + repr(written) + " }}{% endfor %}"
    template = ChatTemplate("{% for m in messages %}<|start|>" + body + "<|end|>{% endfor %}", "t")
    assert (template.takes_parts, template.image_text) == (True, written)


def test_further_arguments_reach_the_template():
    source = "{{ enable_thinking is defined and not enable_thinking }} {{ tools }}"
    assert render(source) == "False None"
    assert render(source, enable_thinking=False, tools=[1]) == "True [1]"


@pytest.mark.parametrize(
    ("on_system", "expected"),
    [
        ("{{ raise_exception('only user and assistant roles') }}", "[A\nB\nhi]yes[C\nmore]"),
        ("", "[A\nB\nhi]yes[C\nmore]"),
        ("({{ m.content }})", "(A)(B)[hi]yes(C)[more]"),
    ],
)
def test_a_system_message_that_the_template_refuses_or_drops_opens_the_users_turn(on_system, expected):
    source = "{% for m in messages %}{% if m.role == 'system' %}" + on_system
    source += "{% elif m.role == 'user' %}[{{ m.content }}]{% else %}{{ m.content }}{% endif %}{% endfor %}"
    turns = ("system", "A"), ("system", "B"), ("user", "hi"), ("assistant", "yes"), ("system", "C"), ("user", "more")
    messages = [{"role": role, "content": content} for role, content in turns]
    assert ChatTemplate(source, "t").render(messages, bos_token="", eos_token="") == expected


def test_a_folded_system_message_goes_before_the_pictures():
    source = "{% for m in messages if m.role == 'user' %}{% for p in m.content %}[{{ p.text or '<image>' }}]"
    template = ChatTemplate(source + "{% endfor %}{% endfor %}", "t")
    system, text = ({"type": "text", "text": text} for text in ("Be brief.", "What?"))
    for parts, expected in ([text], "[Be brief.\nWhat?]"), ([{"type": "image"}, text], "[Be brief.\n][<image>][What?]"):
        messages = [{"role": "system", "content": [system]}, {"role": "user", "content": parts}]
        assert template.render(messages, bos_token="", eos_token="") == expected


def test_files_are_read_in_the_order_of_transformers(tmp_path):
    assert read_template(tmp_path) is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "tokenizer"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (tmp_path / "processor_config.json").write_text("{}")
    assert read_template(tmp_path).source == "tokenizer"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read_template(tmp_path).source == "a\nb"
    for name in "chat_template.json", "processor_config.json":
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert read_template(tmp_path).source == name


def test_a_template_that_takes_parts_but_wants_its_system_message_as_a_string():
    source = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'system' %}{{ m.content | trim }}{% else %}"
        "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    turns = [{"role": role, "content": [{"type": "text", "text": role[0]}]} for role in ("system", "user")]
    assert ChatTemplate(source, "t").render(turns, bos_token="", eos_token="") == "[system]s[user]u"


@pytest.mark.parametrize("on_later", ["", "{{ raise_exception('it must be at the beginning') }}"])
@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system system user", "(0\n1)[2]"),
        ("system user assistant system system user", "(0)[1]2[3\n4\n5]"),
        ("user system system", "[0\n1\n2]"),
        ("user assistant system", "[0]1[2]"),
    ],
)
def test_no_system_message_is_lost_where_the_template_takes_only_the_first(on_later, roles, expected):
    source = "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% elif m.role == 'assistant' %}"
    source += "{{ m.content }}{% elif loop.first %}({{ m.content }}){% else %}" + on_later + "{% endif %}{% endfor %}"
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles.split())]
    assert ChatTemplate(source, "t").render(messages, bos_token="", eos_token="") == expected
