"""Small pooling checkpoints, and what transformers makes of them."""

import json
import string

import numpy as np
import torch
import transformers
from tokenizers import processors

from relight.core.record import Record, Sampling
from tests.support.checkpoints import BOS, EOS, VOCAB, byte_level_tokenizer
from tests.support.engines import record

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
POSITIONS = 160
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "initializer_range": 0.15}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
CONFIGS = {
    "Bert": {},
    "Roberta": {"type_vocab_size": 1, "pad_token_id": 0},
    "XLMRoberta": {"type_vocab_size": 1, "pad_token_id": 0},
    "Qwen3": DECODER,
    "Mistral": DECODER | {"sliding_window": 24},
}
TEXTS = ["The sky is blue.", "", "a", "naïve 日本語 🙂 ﷽", "Hello there, how are you? " * 4, "one two three " * 90]


def tokenizer_for(family):
    if family == "Bert":
        letters = [*string.ascii_lowercase, *string.digits]
        pieces = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *".,?日本",
            *letters,
            *(f"##{each}" for each in letters),
        ]
        return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)})
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", None
    if "Roberta" in family:
        tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", EOS), ("<s>", BOS))
    return tokenizer


def save_model(folder, architecture, **overrides):
    """`architecture` is a class of transformers, such as "BertModel"."""
    family = next(each for each in CONFIGS if architecture.startswith(each))
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | CONFIGS[family] | overrides))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer_for(family).save_pretrained(folder)
    return folder


def add_modules(folder, *modules, max_seq_length=None, **settings):
    """Write the files of sentence-transformers. Each module is its kind, and its config if it has one."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / listed[-1]["path"]).mkdir(exist_ok=True)
            (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": max_seq_length}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def pooled_by(mode):
    return "Pooling", {"pooling_mode": mode}


class Reference:
    """transformers' model, on one prompt at a time."""

    def __init__(self, folder):
        [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
        self.model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def hidden(self, ids):
        return self.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0].numpy()

    @torch.inference_mode()
    def logits(self, ids, pair_start=0):
        types = {"token_type_ids": (torch.arange(len(ids)) >= pair_start).long()[None]} if pair_start else {}
        return self.model(torch.tensor([ids]), **types).logits[0].numpy()

    def tokenize(self, *texts, max_length):
        """Return the ids of a text or a pair, and where the second token type starts."""
        encoded = self.tokenizer(*([text] for text in texts), truncation=True, max_length=max_length)
        [types] = encoded.get("token_type_ids", [[]])
        return encoded["input_ids"][0], types.index(1) if 1 in types else 0


def unit(vector):
    return vector / np.linalg.norm(vector)


def pool(engine, prompts, pair_starts=None):
    """Return what a `LocalEngine` makes of prompts, before the front's activation."""
    records = [
        Record(id=record(prompt).id, prompt=prompt, pair_start=start, sampling=Sampling(max_tokens=0))
        for prompt, start in zip(prompts, pair_starts or [0] * len(prompts), strict=True)
    ]
    return np.array([np.frombuffer(outcome.progress[-1].pooled, np.float32) for outcome in engine.run(records)])


def check_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.array(found), np.array(expected), atol=tolerance, rtol=0)
