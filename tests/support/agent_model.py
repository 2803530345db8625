"""A real model that plays an agent, behind a template that renders tools and calls in Hermes's form.

Each token decides the next. The template ends a prompt with a token that starts one script: the answer after a tool's
result, and otherwise the script that the user's last message names, as in "#patch".
"""

import json

from tokenizers import Tokenizer, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from tests.support.checkpoints import EOS, byte_level_tokenizer
from tests.support.scripted import save_reciting_model

VOCAB = 384
PATCH = '*** Begin Patch\n*** Add File: notes.txt\n+"Zürich"\n*** End Patch\n'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


# The tokens of each script. No token may occur twice.
SCRIPTS = {
    "answer": ["<think>\nIt is ", "mild", ".\n</think>\n\nIt", " is mild", " in Zürich."],
    "weather": ["<think>\nI need data.\n</think>\n\n", "One moment.\n", call("get_weather", city="Zürich")],
    "exec": ["<think>\nA command helps.\n</think>\n\n", call("exec_command", cmd="echo hello")],
    "patch": ["I will edit it.\n", call("apply_patch", input=PATCH)],
    "search": [call("tool_search", query="goal")],
    "goal": [call("goals__get_goal")],
    "pair": [call("exec_command", cmd="pwd") + "\n", call("exec_command", cmd="ls")],
    "shell": [call("shell", commands=["ls"])],
    "local": [call("local_shell", command=["ls", "-l"])],
    "create": [call("apply_patch", type="create_file", path="a.txt", diff="+a\n")],
    "read": ["<think>\nThe file knows.\n</think>\n\n", "Let me look.\n", call("Read", file_path="notes.txt")],
    "find": [call("ToolSearch", query="select:NotebookEdit")],
    "notebook": [call("NotebookEdit", notebook_path="a.ipynb", new_source="1 + 1")],
    "both": [call("Read", file_path="a.txt") + "\n", call("Read", file_path="b.txt")],
}
TEMPLATE = """\
{%- if tools %}<|system|>You can call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|end|>
{% endif %}
{%- set next = namespace(script="answer") %}
{%- for message in messages %}<|{{ message.role }}|>
{%- if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or () %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>
{%- endfor %}<|end|>
{% if message.role in ("user", "tool") %}{% set next.script = "answer" %}{% endif %}
{%- for name in SCRIPTS if message.role == "user" and "#" ~ name in message.content %}
{%- set next.script = name %}
{%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><|{{ next.script }}|>{% endif %}""".replace("SCRIPTS", repr(list(SCRIPTS)))


def _in_vocabulary(text):
    [(spelled, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return spelled


def _tokenizer(pieces):
    """Make a tokenizer in which the pieces are ordinary tokens, which a grammar allows and no text is encoded to."""
    base = byte_level_tokenizer()
    backend = json.loads(base.backend_tokenizer.to_str())
    vocabulary = backend["model"]["vocab"]
    for piece in pieces:
        assert piece not in vocabulary
        vocabulary[piece] = len(vocabulary)
    backend = Tokenizer.from_str(json.dumps(backend))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **base.special_tokens_map)


def save_agent_model(folder):
    scripts = [[f"<|{name}|>", *map(_in_vocabulary, tokens)] for name, tokens in SCRIPTS.items()]
    tokenizer = _tokenizer([token for script in scripts for token in script[1:]])
    tokenizer.add_tokens([script[0] for script in scripts])
    assert len(tokenizer) <= VOCAB
    shape = {"hidden_size": VOCAB, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=VOCAB, eos_token_id=EOS, head_dim=16, max_position_embeddings=2**17, **shape)
    return save_reciting_model(folder, config, tokenizer, scripts)
