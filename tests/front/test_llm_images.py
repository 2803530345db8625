"""Images in the Python API, and the tokens that each family's prompts get."""

import copy
import json
import random
import threading

import pytest
import transformers

from relight import LLM, InvalidRequestError, JournalError, SamplingParams
from relight.core.options import EngineOptions
from relight.front.checkpoint.pictures import PictureProcessor
from relight.front.inputs.pictures.expansion import Vision
from relight.front.inputs.pictures.loader import PictureLoader
from relight.front.inputs.tokenization import TOKENIZED_AT_ONCE, PromptTokenizer
from relight.text.chat import Conversation
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import VOCAB
from tests.support.durable import dying_after
from tests.support.engines import describe
from tests.support.pictures import encoded, image_part, text_part
from tests.support.vision import VISION_VARIANTS, VisionOracle, draw, save_vision_variant

FIRST, SECOND = draw(70, 41), draw(33, 90, 1)
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
TEXT = f"Compare {PLACEHOLDER} with {PLACEHOLDER}."
OWN_TEMPLATE, FOR_TEXT = "chat_template.jinja", "{% for m in messages %}{{ m.role }} says {{ m.content }}{% endfor %}"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer's template is not its processor's."""
    folder = save_vision_variant(tmp_path_factory.mktemp("sighted"), "qwen3-vl")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": (folder / OWN_TEMPLATE).read_text()}))
    (folder / OWN_TEMPLATE).unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": FOR_TEXT}))
    return folder


@pytest.fixture(scope="module")
def sighted(folder):
    with LLM(folder, device="cpu", kv_cache_tokens=4096, mm_processor_kwargs={"max_pixels": 2048}) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(folder):
    return VisionOracle(folder, max_pixels=2048)


def with_images(*pictures, **prompt):
    return (prompt or {"prompt": TEXT}) | {"multi_modal_data": {"image": list(pictures)}}


def chat_with(picture):
    return [{"role": "user", "content": [{"type": "image_pil", "image_pil": picture}, text_part("What is it?")]}]


def assert_greedy(oracle, output, pictures):
    tokens = output.outputs[0].token_ids
    assert oracle.logprobs(output.prompt_token_ids, tokens, pictures).argmax(-1).tolist() == tokens


def test_a_prompt_has_its_placeholders_in_text_or_in_ids(sighted, oracle):
    [output] = sighted.generate(with_images(FIRST, encoded(SECOND)), GREEDY)
    assert_greedy(oracle, output, [FIRST, SECOND])
    assert output.prompt == TEXT
    for ids in sighted.get_tokenizer().encode(TEXT), output.prompt_token_ids:
        [same] = sighted.generate(with_images(FIRST, SECOND, prompt_token_ids=ids), GREEDY)
        assert (same.prompt_token_ids, same.outputs[0].token_ids) == (
            output.prompt_token_ids,
            output.outputs[0].token_ids,
        )


def test_a_text_that_is_tokenized_in_pieces_keeps_its_images_tokens(sighted):
    prompts, count = copy.copy(sighted.prompt_tokenizer), 500
    prompts.max_len = 2**17
    one, many = (prompts.encode(with_images(*[FIRST] * n, prompt=f"See {PLACEHOLDER}" * n)) for n in (1, count))
    [span], length = one.images, len(one.ids) - 1  # after its BOS
    assert count * span.image.num_tokens * len("<|image_pad|>") > TOKENIZED_AT_ONCE
    assert many.ids == one.ids[:1] + one.ids[1:] * count
    assert [each.start for each in many.images] == [span.start + number * length for number in range(count)]


def test_chat_takes_an_object_or_a_url(sighted, oracle):
    linked = [{"role": "user", "content": [image_part(FIRST), text_part("What is it?")]}]
    for output in sighted.chat([chat_with(FIRST), linked], GREEDY):
        assert_greedy(oracle, output, [FIRST])


@pytest.mark.parametrize("detail", ["auto", "low"])
def test_a_detail_that_has_no_effect_is_named(sighted, caplog, detail):
    part = image_part(FIRST)
    part["image_url"]["detail"] = detail
    sighted.chat([{"role": "user", "content": [part]}], GREEDY)
    assert ("detail has no effect" in caplog.text) == (detail == "low")


def test_a_chat_keeps_the_tokenizers_template_with_or_without_a_picture(sighted):
    outputs = sighted.chat([[{"role": "user", "content": "Hi"}], chat_with(FIRST)], GREEDY)
    assert [output.prompt for output in outputs] == ["user says Hi", f"user says {PLACEHOLDER}What is it?"]


@pytest.mark.parametrize("settings", [{"n": 2, "seed": 1}, {"n": 2, "use_beam_search": True, "temperature": 0}])
def test_every_sample_and_beam_sees_the_image(sighted, oracle, settings):
    [output] = sighted.chat(chat_with(SECOND), SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, **settings))
    for sample in output.outputs:
        expected = oracle.chosen(output.prompt_token_ids, sample.token_ids, [SECOND]).sum().item()
        assert sample.cumulative_logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (with_images(FIRST), "has 1 images, and the prompt must have <|image_pad|> once for each, but has it 2 times"),
        (with_images(FIRST, prompt_token_ids=[5, 6]), "but has it 0 times"),
        (with_images(FIRST, draw(900, 2)), "image 2 cannot be used: the model's image processor refuses"),
        ({"prompt": TEXT, "multi_modal_data": {"video": [FIRST]}}, "has 'video', and only images are supported"),
        ({"prompt": TEXT, "multi_modal_data": {"audio": (b"", 16000)}}, "has 'audio', and only images are supported"),
        ({"prompt": TEXT, "multi_modal_data": FIRST}, 'multi_modal_data must be a dict such as {"image": picture}'),
    ],
)
def test_a_prompt_that_does_not_match_its_images_is_refused(sighted, prompt, words):
    with pytest.raises(InvalidRequestError) as refused:
        sighted.generate(prompt)
    assert words in str(refused.value)


def test_a_calls_pictures_are_preprocessed_at_once_and_its_seeds_are_drawn_in_order(sighted, monkeypatch):
    pictures = [draw(40, 40, seed) for seed in (11, 12)]
    prompts = [with_images(pictures[0], prompt=PLACEHOLDER), "Hi", with_images(pictures[1], prompt=PLACEHOLDER)]
    params = SamplingParams(max_tokens=6, ignore_eos=True)
    monkeypatch.setattr(sighted._inputs, "_seeds", random.Random(1))
    alone = [sighted.generate(prompt, params)[0] for prompt in prompts]

    both, preprocess = threading.Barrier(2, timeout=30), PictureLoader._preprocess

    def meet_the_other(*given):
        both.wait()
        return preprocess(*given)

    monkeypatch.setattr(PictureLoader, "_preprocess", meet_the_other)
    monkeypatch.setattr(sighted._inputs, "_seeds", random.Random(1))
    together = sighted.generate(prompts, params)
    assert [each.outputs[0].token_ids for each in together] == [each.outputs[0].token_ids for each in alone]


@pytest.mark.parametrize("bad", [with_images(FIRST, b"no image"), {"prompt": TEXT, "multi_modal_data": FIRST}, ""])
def test_a_call_names_its_first_bad_prompt(sighted, bad):
    good, also_bad = with_images(FIRST, SECOND), {"prompt": TEXT, "multi_modal_data": {"video": []}}
    with pytest.raises(InvalidRequestError, match=r"^prompt 1: "):
        sighted.generate([good, bad, good, also_bad], GREEDY)


def test_a_model_that_takes_no_images_says_why(llm):
    with pytest.raises(InvalidRequestError, match=r"messages has an image, and this model takes none: \w+"):
        llm.chat(chat_with(FIRST))


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_without_its_tower_a_model_serves_text_and_refuses_images(folder, sighted, option, caplog):
    with LLM(folder, device="cpu", kv_cache_tokens=512, max_image_pixels=100, **option) as llm:
        assert llm.generate("Hi", GREEDY)[0].outputs[0].text == sighted.generate("Hi", GREEDY)[0].outputs[0].text
        with pytest.raises(InvalidRequestError, match=r"this model takes none: .*(language.model.only|limit.mm)"):
            llm.generate(with_images(FIRST, SECOND))
    assert "max_image_pixels has no effect, since this model takes no images" in caplog.text


@pytest.mark.slow
def test_without_a_tokenizer_no_tower_is_loaded(folder):
    with LLM(folder, device="cpu", kv_cache_tokens=512, skip_tokenizer_init=True) as llm:
        assert llm.spec.vision is None
        with pytest.raises(InvalidRequestError, match="this model takes none: images need a tokenizer"):
            llm.generate(with_images(FIRST, prompt_token_ids=[5, 6]))


def test_a_journal_goes_on_with_the_same_pictures_alone(sighted, tmp_path):
    with dying_after(3):
        [first] = sighted.chat(chat_with(FIRST), GREEDY, journal=tmp_path / "journal")
    with pytest.raises(JournalError, match="other prompts: an image of prompt 0 differs"):
        sighted.chat(chat_with(draw(*FIRST.size, 5)), GREEDY, journal=tmp_path / "journal")
    for same in FIRST.copy(), encoded(FIRST):
        [again] = sighted.chat(chat_with(same), GREEDY, journal=tmp_path / "journal")
        assert again.outputs[0].token_ids == first.outputs[0].token_ids


def test_a_resumed_image_lies_where_the_saved_prompt_has_it(sighted, oracle, tmp_path, monkeypatch):
    """A template may write the date, which moves all that follows it."""
    tokenizer = sighted.get_tokenizer()
    with dying_after(2):
        [first] = sighted.chat(chat_with(SECOND), GREEDY, journal=tmp_path / "journal")
    monkeypatch.setattr(tokenizer, "chat_template", "It is another day. " + tokenizer.chat_template)
    [again] = sighted.chat(chat_with(SECOND), GREEDY, journal=tmp_path / "journal")
    assert again.prompt_token_ids == first.prompt_token_ids
    assert_greedy(oracle, again, [SECOND])


GEMMA_TOKENS = "image_token", "boi_token", "eoi_token"
NO_VIDEO = {"video_processor": None}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


@pytest.mark.parametrize(
    ("variant", "name", "settings", "kwargs"),
    [
        ("qwen3.5", "Qwen3VLProcessor", NO_VIDEO, {}),
        ("qwen2.5-vl", "Qwen2_5_VLProcessor", NO_VIDEO, {}),
        ("gemma3", "Gemma3Processor", {"image_seq_length": 49}, {}),
        ("gemma3", "Gemma3Processor", {"image_seq_length": 49}, PAN_AND_SCAN),
        ("gemma4", "Gemma4Processor", NO_VIDEO | {"feature_extractor": None}, {}),
        ("smolvlm", "Idefics3Processor", {"image_seq_len": 25}, {}),
    ],
)
def test_a_chats_tokens_are_those_of_the_checkpoints_processor(tmp_path, monkeypatch, variant, name, settings, kwargs):
    spec = describe(save_vision_variant(tmp_path, variant), {"mm_processor_kwargs": kwargs})[1]
    tokenizer = Tokenizer(tmp_path)
    vision = Vision(spec.vision, PictureLoader(EngineOptions("m")), PictureProcessor(spec).process, tokenizer)
    parts = [text_part("Compare\n"), image_part(FIRST), image_part(SECOND), text_part("\n\nclosely.")]
    chat = Conversation([{"role": "user", "content": parts}])
    found = PromptTokenizer(tokenizer, None, VOCAB, 4096, vision).encode(chat.as_prompt())

    roles = dict(zip(GEMMA_TOKENS, VISION_VARIANTS[variant][-1].tokens, strict=False)) if "gemma" in variant else {}
    roles |= (
        dict.fromkeys(("audio_token", "boa_token", "eoa_token", "pad_token"), "</s>") if variant == "gemma4" else {}
    )
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=roles)
    # The parts for video need torchvision, and are left out.
    monkeypatch.setattr(transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    own_parts = {"image_processor": VisionOracle(tmp_path).processor, "tokenizer": own_tokenizer}
    try:
        kind = getattr(transformers, name)
    except ModuleNotFoundError:
        pytest.skip(f"this release of transformers has {name} only with torchvision")
    processor = kind(**own_parts, **settings)
    messages = [{"role": "user", "content": [part if "text" in part else {"type": "image"} for part in parts]}]
    text = own_tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = processor(text=text, images=[[FIRST, SECOND]], add_special_tokens=False, **kwargs)
    assert [found.ids] == expected["input_ids"]
