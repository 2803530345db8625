"""A tiny random checkpoint of each vision family, pictures for it, and transformers as the judge of both."""

import copy
import json
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForImageTextToText

from relight.core.images import find_spans
from relight.front.checkpoint.pictures import PictureProcessor, find_processor
from tests.support import families
from tests.support.checkpoints import byte_level_tokenizer, ids
from tests.support.engines import describe, record
from tests.support.families import EXPERTS, GEMMA3, GEMMA4_EDGE, GEMMA4_WIDE, gemma4, hybrid, llama_like, own_heads

IMAGE, OPENER, CLOSER = 300, 301, 302  # the first ids after the tokenizer's own
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)


class Sight(NamedTuple):
    """What a family's checkpoint has for images."""

    tokens: list[str]  # from `IMAGE` on
    placeholder: str  # as its template writes it
    config: dict
    processor: dict


NORMALIZED = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.3]}
QWEN = Sight(
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image_token_id": IMAGE, "vision_start_token_id": OPENER, "vision_end_token_id": CLOSER, "video_token_id": 319},
    {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 256, "max_pixels": 8192}
    | NORMALIZED,
)
GEMMA_3 = Sight(
    ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "<start_of_image>",
    {"image_token_index": IMAGE, "boi_token_index": OPENER, "eoi_token_index": CLOSER, "mm_tokens_per_image": 49},
    {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}} | NORMALIZED,
)
GEMMA_4 = Sight(
    ["<|image|>", "<|image>", "<image|>"],
    "<|image|>",
    {"image_token_id": IMAGE, "boi_token_id": OPENER, "eoi_token_id": CLOSER},
    {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
)
SMOL = Sight(
    [
        *("<image>", "<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ],
    "<image>",
    {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0},
    {"size": {"longest_edge": 84}, "max_image_size": {"longest_edge": 42}} | NORMALIZED,
)
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 4}
SIGLIP = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 2, "position_embedding_size": 210}
INTERLEAVED = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
IN_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
HYBRID_ROPE = {"rope_parameters": INTERLEAVED | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}


def qwen3_tower(out_hidden_size, deep=()):
    sizes = {"out_hidden_size": out_hidden_size, "num_position_embeddings": 25}
    return QWEN_TOWER | sizes | {"deepstack_visual_indexes": list(deep)}


# The model's type, its text model, its tower, and the rest. Gemma's images are longer than its windows.
VISION_VARIANTS = {
    "qwen3.5": ("qwen3_5", hybrid("LFL", **HYBRID_ROPE), qwen3_tower(64), QWEN),
    "qwen3.5-moe": ("qwen3_5_moe", hybrid("LF", **families.SHARED_EXPERT, **HYBRID_ROPE), qwen3_tower(64), QWEN),
    "qwen3-vl": (
        "qwen3_vl",
        own_heads(4, 2, 32, num_hidden_layers=3, rope_parameters=INTERLEAVED),
        qwen3_tower(96, [0, 1]),
        QWEN,
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        own_heads(4, 2, 32, rope_parameters=INTERLEAVED, **EXPERTS),
        qwen3_tower(96, [0, 2]),
        QWEN,
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        llama_like(2, 1, 32, rope_parameters=IN_SECTIONS),
        QWEN_TOWER | {"out_hidden_size": 64, "window_size": 24, "fullatt_block_indexes": [1]},
        QWEN,
    ),
    "gemma3": ("gemma3", own_heads(4, 2, 32, **GEMMA3), SIGLIP | {"image_size": 56, "vision_use_head": False}, GEMMA_3),
    "gemma4": ("gemma4", gemma4("SFSF", 2, 32, 2, **GEMMA4_WIDE), GEMMA4_TOWER | {"standardize": True}, GEMMA_4),
    "gemma4-e4b": (
        "gemma4",
        gemma4("SFSF", 2, 32, num_kv_shared_layers=2, **GEMMA4_EDGE),
        GEMMA4_TOWER | {"use_clipped_linears": True},
        GEMMA_4,
    ),
    "gemma4-12b": (
        "gemma4_unified",
        gemma4("SF", 2, 32, 2, **GEMMA4_WIDE),
        {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70, "patch_size": 2},
        GEMMA_4,
    ),
    "smolvlm": ("idefics3", llama_like(2, 1, 32, model_type="llama"), SIGLIP | {"image_size": 42}, SMOL),
    "smolvlm2": ("smolvlm", llama_like(2, 1, 32, model_type="llama"), SIGLIP | {"image_size": 42}, SMOL),
}
PROCESSORS = {
    "qwen": "qwen2_vl.Qwen2VLImageProcessorPil",
    "gemma3": "gemma3.Gemma3ImageProcessorPil",
    "gemma4": "gemma4.Gemma4ImageProcessorPil",
    "idefics3": "idefics3.Idefics3ImageProcessorPil",
    "smolvlm": "smolvlm.SmolVLMImageProcessorPil",
}


@torch.no_grad()
def save_vision_variant(folder, name, dtype=torch.float32, *, text=(), tower=()):
    """Save a model with its tokenizer, a chat template and its image processor's settings. The keywords are changes."""
    model_type, own_text, own_tower, sight = VISION_VARIANTS[name]
    parts = {"text_config": own_text | dict(text), "vision_config": own_tower | dict(tower)}
    settings = copy.deepcopy(parts | sight.config)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    families.randomize(model, model_type)
    for parameter in model.parameters():
        if parameter.dim() > 3:  # a convolution
            parameter.normal_(std=1.2 / parameter[0].numel() ** 0.5)
    for path, buffer in model.named_buffers():
        if path.endswith(("_min", "_max")):
            buffer.uniform_(1.5, 2.5).mul_(-1 if path.endswith("_min") else 1)
        elif path.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(sight.tokens, special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(sight.tokens[:3]) == [IMAGE, OPENER, CLOSER]
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", sight.placeholder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(sight.processor))
    return folder


def draw(width, height, seed=0):
    """An RGB picture of smooth colours with some noise, which no flip or turn leaves as it is."""
    rng = np.random.default_rng(seed)
    smooth = PIL.Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height))
    noisy = np.asarray(smooth) + rng.integers(-30, 30, (height, width, 3))
    return PIL.Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def words(count, seed=0):
    """Token ids, none of which belongs to an image."""
    return ids(count, seed, vocab=IMAGE)


class Prompts:
    """Makes records as the front does, from parts that are lists of token ids or pictures."""

    def __init__(self, folder, **options):
        self.spec = describe(folder, options)[1]
        self.processor = PictureProcessor(self.spec)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def record(self, parts, max_tokens=6, **sampling):
        """By default its tokens are close to random, so that their logprobs show every error in the logits."""
        prompt, images = [], []
        for part in parts:
            if isinstance(part, list):
                prompt += part
                continue
            picture = self.processor.process(part)
            text = picture.text(self.tokenizer.convert_ids_to_tokens)
            prompt += self.tokenizer.encode(text, add_special_tokens=False)
            images += picture.images
        made = record(prompt, max_tokens, **{"temperature": 50.0, "seed": len(prompt)} | sampling)
        return replace(made, images=find_spans(prompt, images, self.spec.vision.image_token))


class VisionOracle:
    """transformers' model and its image processor, which rescales and normalizes the pictures itself."""

    def __init__(self, folder, device="cpu", dtype=torch.float32, **processor_kwargs):
        config = AutoConfig.from_pretrained(folder)
        how = {"attn_implementation": "eager" if config.model_type == "gemma4" else "sdpa"}
        if config.model_type.endswith("moe"):
            how["experts_implementation"] = "eager"
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **how).to(device).eval()
        [name] = [name for start, name in PROCESSORS.items() if config.model_type.startswith(start)]
        self.processor = find_processor(name).from_pretrained(folder, **processor_kwargs)

    @torch.no_grad()
    def logprobs(self, prompt, output, pictures=(), num_scored=0):
        """[len(output) or num_scored, vocab]: what each of the last tokens follows. Only the prompt has images."""
        model, tokens = self.model, torch.tensor([prompt + output[:-1]])
        is_image = torch.tensor([[token == model.config.image_token_id for token in prompt] + [0] * len(output[:-1])])
        inputs = self._image_inputs(list(pictures), is_image.long()) if pictures else {}
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        if model.config.model_type == "gemma4_unified":  # as in its `generate`; `forward` would mask otherwise
            embedded = torch.empty(1, tokens.shape[1], 0, dtype=model.dtype, device=model.device)
            types = inputs.get("mm_token_type_ids")
            inputs["attention_mask"] = model.create_masks_for_generate(model.config, embedded, None, None, None, types)
        logits = model(tokens.to(model.device), **inputs, use_cache=False).logits
        return logits[0, -(num_scored or len(output)) :].float().log_softmax(-1).cpu()

    def chosen(self, prompt, output, pictures=()):
        """The logprob of each output token."""
        return self.logprobs(prompt, output, pictures)[range(len(output)), output]

    def _image_inputs(self, pictures, is_image):
        model_type = self.model.config.model_type
        is_tiled = model_type in ("idefics3", "smolvlm")
        inputs = dict(self.processor([pictures] if is_tiled else pictures, return_tensors="pt"))
        inputs.pop("num_crops", None)
        inputs.pop("num_soft_tokens_per_image", None)
        if model_type == "gemma4_unified":
            inputs = _merge_patches(**inputs, patch_size=self.processor.patch_size)
        if not is_tiled:
            inputs["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = is_image
        return inputs


def _merge_patches(pixel_values, image_position_ids, patch_size):
    """Cut the pictures into patches three times as wide, as the unified processor does with torchvision."""
    merged = torch.zeros(len(pixel_values), pixel_values.shape[1] // 9, 9 * pixel_values.shape[2])
    cells = torch.full((*merged.shape[:2], 2), -1)
    for number, (patches, positions) in enumerate(zip(pixel_values, image_position_ids, strict=True)):
        width, height = (positions.amax(0) + 1).tolist()
        grid = patches[: width * height].view(height, width, patch_size, patch_size, 3)
        whole, side = grid.transpose(1, 2).reshape(height * patch_size, width * patch_size, 3), 3 * patch_size
        for index, (row, column) in enumerate(np.ndindex(height // 3, width // 3)):
            merged[number, index] = whole[row * side :, column * side :][:side, :side].flatten()
            cells[number, index] = torch.tensor([column, row])
    return {"pixel_values": merged, "image_position_ids": cells}
