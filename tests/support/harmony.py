"""A tiny gpt-oss with the published chat template, whose head is fitted so that it recites replies in Harmony."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GptOssConfig, GptOssForCausalLM, PreTrainedTokenizerFast

from relight.text.formats.harmony import HARMONY
from tests.support.templates import published

TEMPLATE = published().get("trl-gptoss")
NEXT = "<|end|><|start|>assistant"
QUESTION, RESULT = "Tell me what the weather is like in Zürich", '{"sky": "clear", "wind": "none at all"}'
FIRST_THOUGHT, PREAMBLE, ARGUMENTS = "I need data.", "One moment.", '{"city": "Zürich"}'
SECOND_THOUGHT, ANSWER = "Now I know.", "It is mild."
CALLING = (
    f"<|channel|>analysis<|message|>{FIRST_THOUGHT}{NEXT}<|channel|>commentary<|message|>{PREAMBLE}{NEXT}"
    f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
)
ANSWERING = f"<|channel|>analysis<|message|>{SECOND_THOUGHT}{NEXT}<|channel|>final<|message|>{ANSWER}<|return|>"
REPLIES = {QUESTION + NEXT: CALLING, RESULT + NEXT: ANSWERING}  # by the end of the prompt
WINDOW = 10  # the tokens that decide the next


def harmony_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(HARMONY.markers)
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*REPLIES, *REPLIES.values()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>", chat_template=TEMPLATE)


@torch.no_grad()
def save_harmony_model(folder):
    torch.manual_seed(0)
    tokenizer = harmony_tokenizer()
    sizes = {"hidden_size": 192, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
    layers = {"num_hidden_layers": 1, "sliding_window": WINDOW, "num_local_experts": 4, "initializer_range": 0.07}
    end = tokenizer.eos_token_id  # as in the published config.json, which leaves <|call|> out
    model = GptOssForCausalLM(GptOssConfig(vocab_size=len(tokenizer), eos_token_id=end, **sizes, **layers))
    states, targets = [], []
    for prompt, reply in REPLIES.items():
        before, tokens = tokenizer.encode(prompt), tokenizer.encode(reply)
        assert len(before) > WINDOW
        states.append(model.model(torch.tensor([before + tokens[:-1]])).last_hidden_state[0, len(before) - 1 :])
        targets += tokens
    logits = 30 * torch.nn.functional.one_hot(torch.tensor(targets), len(tokenizer)).float()
    model.lm_head.weight.copy_((torch.cat(states).pinverse() @ logits).T)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
