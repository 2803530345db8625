"""A conversation's pictures reach the prompt where they were, whatever the template has a place for."""

import json
import shutil

import pytest

from relight import InvalidRequestError
from relight.text.chat import CheckedConversation, Conversation
from relight.text.tokenizer import Tokenizer
from tests.support.pictures import image_part, text_part
from tests.support.templates import OWN, conversation, published

PARTS = "{% for p in m.content %}{{ '[<img>]' if p.type == 'image' else p.text }}{% endfor %}"
ANY_CONTENT = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
OF_USERS = "{{ raise_exception('no images here') if m.role != 'user' and m.content is not string }}" + ANY_CONTENT
OWN_TEMPLATES = {
    "any role": OWN["hermes"].replace("{{ m.content }}", ANY_CONTENT),
    "users alone": OWN["hermes"].replace("{{ m.content }}", OF_USERS),
    "one call at a time": OWN["llama"].replace("{{ m.content }}", OF_USERS),
    "parts alone": "{% for m in messages %}{{ m.role }}: " + PARTS + "{% endfor %}",
}
TEMPLATES = {name: (source, "<img>") for name, source in OWN_TEMPLATES.items()}
PLACEHOLDERS = {"trl-gemma3": "<start_of_image>", "trl-gemma4_v10": "<|image|>"}
PLACEHOLDERS |= {f"trl-qwen3_{name}": "<|image_pad|>" for name in ("vl", "5_think", "6_v2", "8_v2")}
TEMPLATES |= {name: (source, PLACEHOLDERS[name]) for name, source in published().items() if name in PLACEHOLDERS}
FUNCTIONS = [{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def shown(tokenizer, name, messages, functions=FUNCTIONS):
    """Return the prompt, with each picture's URL in braces where its tokens will go."""
    source, placeholder = TEMPLATES[name]
    chat = CheckedConversation(conversation(tokenizer, source, messages, functions=functions))
    pieces, order = chat.render(tokenizer, None, placeholder)
    urls = [f"{{{chat.picture_sources[index]}}}" for index in order]
    return "".join(piece + url for piece, url in zip(pieces, [*urls, ""], strict=True))


def said(role, label, **more):
    return {"role": role, "content": [text_part(f"{label} says"), image_part(label)], **more}


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": json.dumps(arguments)}}


HISTORY = [
    said("system", "rules"),
    said("user", "question"),
    {"role": "assistant", "tool_calls": [call("call00001"), call("call00002")]},
    said("tool", "second", tool_call_id="call00002"),
    said("tool", "first", tool_call_id="call00001"),
    said("user", "remark"),
    said("assistant", "answer"),
    said("developer", "note"),
    said("user", "last"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_picture_of_any_role_follows_its_text(tokenizer, name):
    prompt = shown(tokenizer, name, HISTORY)
    labels = "rules", "question", "first", "second", "remark", "answer", "note", "last"
    places = [prompt.index(text) for label in labels for text in (f"{label} says", f"{{{label}}}")]
    assert places == sorted(places)
    earlier = shown(tokenizer, name, HISTORY[:2])
    assert prompt.startswith(earlier.partition("{question}")[0])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_users_parts_reach_the_template_with_a_newline_between_two_texts(tokenizer, name):
    source, placeholder = TEMPLATES[name]
    parts = [text_part("Row 1"), text_part("2 cells"), image_part("a"), image_part("a"), text_part("\nThree.")]
    own = [{"role": "user", "content": [text_part("Row 1\n2 cells"), *[{"type": "image"}] * 2, parts[-1]]}]
    expected = tokenizer.hf.apply_chat_template(own, chat_template=source, tokenize=False, add_generation_prompt=True)
    assert shown(tokenizer, name, [{"role": "user", "content": parts}], []) == expected.replace(placeholder, "{a}")


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_conversation_keeps_its_prefix_up_to_its_last_screenshot(tokenizer, name):
    messages, kept = [said("user", "task")], ""
    for turn in range(4):
        messages += [{"role": "assistant", "content": "I look.", "tool_calls": [call(f"call0000{turn}")]}]
        messages += [said("tool", f"screen{turn}", tool_call_id=f"call0000{turn}")]
        prompt = shown(tokenizer, name, messages)
        assert prompt.startswith(kept)
        kept = prompt[: prompt.index(f"{{screen{turn}}}")]


def test_without_a_place_in_a_result_a_picture_is_written_as_a_users_is(tokenizer):
    assert "<turn tool>first says[{first}]</s>" in shown(tokenizer, "users alone", HISTORY)


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_that_spells_the_placeholder_takes_no_pictures_place(tokenizer, name):
    def prompt_with(word):
        messages = [
            {"role": "user", "content": [text_part(f"a {word}"), image_part("one"), text_part(word)]},
            {"role": "assistant", "content": word, "tool_calls": [call("call00001", **{word: word})]},
            {"role": "tool", "tool_call_id": "call00001", "content": [text_part(word), image_part("two")]},
        ]
        return shown(tokenizer, name, messages, [FUNCTIONS[0] | {"description": word}])

    placeholder = TEMPLATES[name][1]
    assert prompt_with(placeholder) == prompt_with("WORD").replace("WORD", placeholder)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (OWN["hermes"], "messages has an image, and the chat template has no place for one"),
        ("{% for m in messages[-1:] %}" + ANY_CONTENT + "{% endfor %}", "writes 1 images, and the messages have 2"),
    ],
)
def test_a_template_that_would_lose_a_picture_is_refused(tokenizer, template, message):
    messages = [said("user", "a"), {"role": "assistant", "content": "b"}, said("user", "c")]
    with pytest.raises(InvalidRequestError, match=message):
        CheckedConversation(Conversation(messages)).render(tokenizer, template, "<img>")


@pytest.mark.parametrize("has_file", [False, True])
def test_a_template_for_text_stays_and_takes_the_processors_wording_of_a_picture(tiny, tmp_path, has_file):
    """It is the tokenizer's, beside a `chat_template.json`, or else the user's."""
    for_text, for_images = OWN["hermes"], OWN_TEMPLATES["parts alone"]
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    config = json.loads((tiny / "tokenizer_config.json").read_text())
    config["chat_template"] = for_text if has_file else for_images
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if has_file:
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": for_images}), "utf-8-sig")
    chat = CheckedConversation(Conversation([said("user", "a")]))
    before, after = chat.render(Tokenizer(tmp_path), None if has_file else for_text, "<img>").pieces
    assert before.endswith("<turn user>a says[")
    assert after.startswith("]</s>")
