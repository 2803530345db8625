"""Prompts for gpt-oss, and the parses of its replies, against `openai-harmony`.

The library reads its vocabulary, `o200k_base.tiktoken`, from the folder that `TIKTOKEN_ENCODINGS_BASE` names.
"""

import json
import os
import random
import time

import pytest

from relight import InvalidRequestError
from relight.text.chat import render
from relight.text.tokenizer import Tokenizer
from tests.support.harmony import ANSWERING, CALLING, NEXT, TEMPLATE, harmony_tokenizer
from tests.support.replies import FUNCTIONS, awkward_arguments, parse
from tests.support.templates import conversation

pytestmark = pytest.mark.skipif(not TEMPLATE, reason="RELIGHT_TEST_REAL names no folder of published files")

QUESTION = {"role": "user", "content": "Hi."}
TEXTS = ["", "One.", "Two\nlines\n", "a\r\nb", 'Zürich "null"']


@pytest.fixture(scope="module")
def library():
    if not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        pytest.skip("TIKTOKEN_ENCODINGS_BASE names no folder with the vocabulary")
    return pytest.importorskip("openai_harmony")


@pytest.fixture(scope="module")
def encoding(library):
    return library.load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    harmony_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("harmony"))
    return Tokenizer(folder)


def random_schema(rng, depth=0):
    def some(count=3):
        return [random_schema(rng, depth + 1) for _ in range(rng.randrange(count + 1))]

    def an_object():
        return {"type": "object", "properties": dict(zip("cab", some(), strict=False)), "required": ["a"]}

    flat = [{}, {"type": ["integer", "null"]}, {"type": "string", "enum": ["x", "y", 3]}, {"$ref": "#"}]
    flat += [{"type": name} for name in ("string", "number", "integer", "boolean", "null", "array", "object")]
    nested = [an_object, lambda: {"type": "array", "items": random_schema(rng, depth + 1)}]
    nested += [lambda: {"oneOf": some()}, lambda: {"anyOf": some()}]
    if depth == 0:
        return an_object()
    schema = rng.choice(nested)() if depth < 4 and rng.random() < 0.5 else rng.choice(flat)
    notes = {"title": rng.choice(TEXTS), "description": rng.choice(TEXTS[:3]), "nullable": rng.random() < 0.7}
    notes |= {
        "examples": rng.sample([*TEXTS, 3], 2),
        "default": rng.choice([*TEXTS, None, 2, 0.5, True, {"ü": [1, 2]}]),
    }
    return schema | {key: value for key, value in notes.items() if rng.random() < 0.3}


def random_chat(library, rng):
    """Return the fields of a chat request, and the same conversation as the library's messages."""

    def said(role, content, **fields):
        author = library.Author(role=role, name=fields.pop("name", None))
        content = library.TextContent(text=content) if isinstance(content, str) else content
        return library.Message(author=author, content=[content], **fields)

    functions = [
        {
            "name": f"f{number}",
            "description": rng.choice([None, *TEXTS]),
            "parameters": rng.choice([None, *[random_schema(rng)] * 5]),
        }
        for number in range(rng.randrange(4))
    ]
    effort, instructions = rng.choice(["low", "medium", "high"]), rng.choice(TEXTS)
    system = library.SystemContent(reasoning_effort=effort.title(), conversation_start_date=time.strftime("%Y-%m-%d"))
    ours, theirs = [], [said("system", system)]
    developer = library.DeveloperContent(instructions=instructions or None)
    if functions:
        described = [library.ToolDescription(**each | {"description": each["description"] or ""}) for each in functions]
        developer = developer.with_function_tools(described)
    if functions or instructions:
        theirs.append(said("developer", developer))
    if instructions:
        ours.append({"role": rng.choice(["system", "developer"]), "content": instructions})
    for turns_left in reversed(range(rng.randint(1, 3))):
        ours.append(QUESTION)
        theirs.append(said("user", QUESTION["content"]))
        for _ in range(rng.randrange(3) if functions else 0):
            names = [rng.choice(functions)["name"] for _ in range(rng.randint(1, 2))]
            arguments, (text, result) = (
                json.dumps(awkward_arguments(rng, ["}"]), ensure_ascii=False),
                rng.sample(TEXTS, 2),
            )
            calls = [{"id": str(n), "function": {"name": name, "arguments": arguments}} for n, name in enumerate(names)]
            ours.append({"role": "assistant", "content": text, "reasoning": "A tool helps.", "tool_calls": calls})
            ours += [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
            # The format drops the reasoning of finished turns, which the library leaves to its caller in some cases.
            theirs += [said("assistant", "A tool helps.", channel="analysis")] * (not turns_left)
            theirs += [said("assistant", text, channel="commentary")] * bool(text)
            for name in (f"functions.{name}" for name in names):
                theirs.append(said("assistant", arguments, channel="commentary", recipient=name, content_type="json"))
                theirs.append(said("tool", result, name=name, channel="commentary", recipient="assistant"))
        if turns_left:
            ours.append({"role": "assistant", "content": (answer := rng.choice(TEXTS)), "reasoning": "I know."})
            theirs.append(said("assistant", answer, channel="final"))
    return {"messages": ours, "functions": functions, "variables": {"reasoning_effort": effort}}, theirs


def test_prompts_equal_the_librarys(library, encoding, tokenizer):
    for seed in range(300):
        request, messages = random_chat(library, random.Random(seed))
        expected = encoding.render_conversation_for_completion(
            library.Conversation(messages=messages), library.Role.ASSISTANT
        )
        prompt = render(tokenizer, conversation(tokenizer, None, **request))
        assert prompt == encoding.decode(expected), seed
        assert encoding.encode(prompt, allowed_special="all") == expected, seed


@pytest.mark.parametrize(
    "reply",
    [
        CALLING,
        ANSWERING,
        "<|channel|>final<|message|>to=me, with no thought<|return|>",
        "<|channel|>analysis<|message|>It is cut o",
        f"<|channel|>analysis<|message|>One.{NEXT}{ANSWERING}",
        ' to=functions.edit<|channel|>commentary json<|message|>{"text": "<|"}<|call|>',
        "<|channel|>commentary to=functions.edit<|constrain|>json<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.a-b.c<|message|>{}<|call|>",
        f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>analysis to=functions.edit code<|message|>{{}}<|call|>",
    ],
)
def test_parses_equal_the_librarys(library, encoding, tokenizer, reply):
    tokens = encoding.encode(reply, allowed_special="all")
    thoughts, texts, calls = [], [], []
    for message in encoding.parse_messages_from_completion_tokens(tokens, library.Role.ASSISTANT):
        if message.recipient:
            calls.append((message.recipient.removeprefix("functions."), json.loads(message.content[0].text)))
        else:
            (thoughts if message.channel == "analysis" else texts).append(message.content[0].text)
    rules = conversation(tokenizer, None, [QUESTION], functions=FUNCTIONS).rules
    assert parse(rules, reply, random.Random(0)) == ("\n".join(thoughts), "\n".join(texts), calls)


def test_a_template_that_is_given_or_that_adds_messages_is_followed_as_it_is(tokenizer, monkeypatch):
    def check(template, given):
        messages = [{"role": "system", "content": "Be brief."}, QUESTION]
        prompt = render(tokenizer, conversation(tokenizer, given, messages))
        return prompt == tokenizer.hf.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )

    assert not check(TEMPLATE, None)  # it ends the instructions with two newlines
    assert check(TEMPLATE, TEMPLATE)
    monkeypatch.setattr(
        tokenizer.hf, "chat_template", TEMPLATE.replace('developer_message = ""', 'developer_message = "Own."')
    )
    assert check(tokenizer.hf.chat_template, None)


def test_a_reply_that_has_begun_keeps_its_reasoning_and_stays_open(tokenizer):
    begun = {"role": "assistant", "content": "It is", "reasoning": "Easy."}
    chat = conversation(tokenizer, None, [QUESTION, begun], add_generation_prompt=False, continue_final_message=True)
    assert render(tokenizer, chat).endswith(
        f"<|channel|>analysis<|message|>Easy.{NEXT}<|channel|>final<|message|>It is"
    )


def test_a_result_without_a_call_is_the_users_and_an_unknown_role_is_refused(tokenizer):
    prompt = render(tokenizer, conversation(tokenizer, None, [QUESTION, {"role": "tool", "content": "Late."}]))
    assert prompt.endswith(f"<|start|>user<|message|><tool_response>\nLate.\n</tool_response>{NEXT}")
    with pytest.raises(InvalidRequestError, match=r"no place .* role 'critic'"):
        render(tokenizer, conversation(tokenizer, None, [QUESTION | {"role": "critic"}]))
