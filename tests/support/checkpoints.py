"""Small checkpoints, written by transformers."""

import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, BOS, EOS = 320, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
REASONING_TEMPLATE = TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
CORPUS = ["The sky is blue, and the sea is green. One, two, three, four, five, six.", "Hello there, how are you today?"]
SPECIAL = ["<unk>", "<s>", "</s>"]


def ids(count, seed=0, vocab=VOCAB):
    rng = random.Random(f"{count} {seed}")
    return [rng.randrange(3, vocab) for _ in range(count)]


def digits(tokens):
    """A text of so many tokens: `byte_level_tokenizer` adds a BOS, and has one for each digit."""
    return "".join(random.Random(tokens).choices("0123456789", k=tokens - 1))


def _wrap(backend):
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # A few ids short of the model's vocabulary, which is padded like those of real models.
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 20, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return _wrap(backend)


def sentencepiece_tokenizer():
    """Like Llama 2's: a space is part of the next token, and unknown characters fall back to bytes."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Thesikyblua", "▁i", "▁is", "▁b", "▁s"]
    merges = [("▁", "i"), ("▁i", "s"), ("▁", "b"), ("▁", "s")]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(backend)


def save_llama(folder, *, shard_size="1GB", dtype=torch.float32, **overrides):
    """The weights are large enough that a wrong rotation, bias or norm changes the output plainly."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def edited_copy(source, target, *, tensors=None, **config):
    """A copy with other config values, and with `tensors(dict)` applied to its weights."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    if tensors:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, target / "model.safetensors", {"format": "pt"})
    return target
