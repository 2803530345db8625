"""A real model that recites: each token decides the next, and a chat template's last token chooses the script."""

import itertools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.checkpoints import EOS, byte_level_tokenizer

SIZE = 512
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
THOUGHT = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
CALLS = "{% for call in m.tool_calls or () %}BODY{% endfor %}"
# For each script: how its template writes a past message `m`, and its tokens. The first of them ends the prompt.
SCRIPTS = {
    "hermes": (
        THOUGHT + CALLS.replace("BODY", "<tool_call>{{ call.function | tojson }}</tool_call>"),
        '<|1|>¦<think>¦\nTwo ¦cities.\n</th¦ink>\n\nOne ¦moment.\n¦<tool_call>¦\n{"name": "wea¦ther", "arguments": {"ci'
        '¦ty": "Zü¦rich }"}}\n</tool_call>\n<tool¦_call>\n{"name": "time", "arguments": {}¦}\n</tool_call>',
    ),
    "llama": (
        CALLS.replace("BODY", "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}"),
        '<|2|>¦<|python_tag|>¦{"name": "weather",¦ "parameters": {"city"¦: "Zürich }"}}',
    ),
    "mistral": (
        CALLS.replace("BODY", "[TOOL_CALLS][{{ call.function | tojson }}]"),
        '<|3|>¦[TOOL_CALLS]¦ [{"name": "weather", "arguments":¦ {"city": "Zürich }"}}, '
        '{"na¦me": "time", "arguments": {}}]',
    ),
    "thinker": (THOUGHT, "<|4|><think>\n¦Well ¦then.¦</think>¦\n\nDone¦ now."),
}


def template(script):
    past, tokens = SCRIPTS[script]
    tools = "{% for tool in tools or () %}{{ tool.function.name }}{% endfor %}"
    return tools + "{% for m in messages %}{{ m.content }}" + past + f"{{% endfor %}}{{{{ {tokens.split('¦')[0]!r} }}}}"


def save_scripted(folder):
    tokenizer, scripts = byte_level_tokenizer(), [tokens.split("¦") for _, tokens in SCRIPTS.values()]
    pieces = list(itertools.chain(*scripts))
    assert len(set(pieces)) == len(pieces)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([piece for piece in pieces if piece not in SPECIAL])
    tokenizer.chat_template = template("hermes")
    shape = {"hidden_size": SIZE, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8}
    return save_reciting_model(folder, LlamaConfig(vocab_size=SIZE, eos_token_id=EOS, **shape), tokenizer, scripts)


def save_reciting_model(folder, config, tokenizer, scripts):
    """Save a model that follows each token of a script with the next. It is as wide as its vocabulary."""
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.dim() == 1)
        model.model.embed_tokens.weight.copy_(torch.eye(config.vocab_size))
        for script in scripts:
            for token, following in itertools.pairwise([*tokenizer.convert_tokens_to_ids(script), EOS]):
                model.lm_head.weight[following, token] = 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
