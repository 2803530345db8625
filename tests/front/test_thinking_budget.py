"""`thinking_token_budget`, from a prompt in each of its forms to the reply."""

import signal

import pytest

from relight import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from relight.front.inputs.thinking import resolve_thinking_budget
from relight.front.inputs.tokenization import PromptTokenizer
from relight.text.chat import Conversation
from relight.text.formats.reasoning import GEMMA4_THOUGHT, HARMONY_ANALYSIS, MISTRAL_THINK, THINK
from relight.text.formats.tool import Tool
from relight.text.reply.rules import ReplyRules
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import REASONING_TEMPLATE, VOCAB, byte_level_tokenizer, sentencepiece_tokenizer
from tests.support.features import MIDWAY
from tests.support.samplings import FEW

QUESTION = [{"role": "user", "content": "Why?"}]
THINKING = {"chat_template": REASONING_TEMPLATE, "chat_template_kwargs": {"enable_thinking": True}, "use_tqdm": False}


def limited(budget, **settings):
    return SamplingParams(**{"thinking_token_budget": budget, "seed": 0, "max_tokens": 24} | settings)


def with_rules(form=THINK, **rules):
    """A chat as the server makes it, whose prompt ends with the opener."""
    template = REASONING_TEMPLATE.replace("enable_thinking", "true").replace("<think>", form.opener)
    return Conversation(QUESTION, template=template, rules=ReplyRules(form, **rules)).as_prompt()


def prompt_tokenizer(folder, hf, template=None, special=()):
    hf.add_tokens(list(special), special_tokens=True)
    hf.save_pretrained(folder)
    return PromptTokenizer(Tokenizer(folder), template, VOCAB, 1024)


def resolve(prompts, prompt, has_grammar=False):
    return resolve_thinking_budget(10, prompts.encode(prompt), prompts, has_grammar=has_grammar)


def test_each_sample_of_a_chat_gets_the_closer_after_its_budget(llm):
    [output] = llm.chat(QUESTION, limited(5, n=3, allowed_token_ids=list(FEW)), **THINKING)
    assert [sample.text[5:13] for sample in output.outputs] == ["</think>"] * 3
    assert len({sample.text for sample in output.outputs}) == 3


@pytest.mark.parametrize("form", [THINK, MISTRAL_THINK, GEMMA4_THOUGHT], ids=lambda form: form.opener)
def test_the_answer_follows_its_grammar_after_a_forced_closer(llm, form):
    params = limited(4, n=4, max_tokens=40, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    [output] = llm.generate(with_rules(form), params, use_tqdm=False)
    for sample in output.outputs:
        assert sample.text.partition(form.closer)[2].strip() in ("yes", "no")
        assert sample.finish_reason == "stop"


def test_a_model_without_markers_refuses_the_budget_unless_the_reply_has_rules(llm):
    with pytest.raises(InvalidRequestError, match="markers of reasoning") as refusal:
        llm.generate("Why?", limited(5), use_tqdm=False)
    assert refusal.value.param == "thinking_token_budget"
    chat = Conversation(QUESTION, rules=ReplyRules()).as_prompt()
    first, second = llm.generate([chat, chat], [limited(0), limited(-1)], use_tqdm=False)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids


def test_reasoning_in_the_prompt_counts_and_a_reply_that_cannot_reason_has_no_budget(tmp_path):
    prompts = prompt_tokenizer(tmp_path, byte_level_tokenizer(), REASONING_TEMPLATE)
    texts = ["Why?", "<think>1</think> <think>", "<think>123", "<think>" + "1" * 20]
    budgets = [resolve(prompts, text) for text in texts]
    assert [(each.has_begun, each.max_tokens) for each in budgets] == [(False, 10), (True, 10), (True, 7), (True, 0)]
    assert resolve(prompts, prompts.encode("<think>123").ids) == budgets[2]
    assert not resolve(prompts, Conversation([{"role": "user", "content": "What is <think>?"}]).as_prompt()).has_begun
    assert resolve(prompts, "<think></think>\n") is None
    assert resolve(prompts, "<think>", has_grammar=True) is None


def test_a_call_pauses_the_budget_unless_a_grammar_wants_the_closer_first(tmp_path):
    prompts, chat = prompt_tokenizer(tmp_path, byte_level_tokenizer()), with_rules(tools=(Tool("f", {}, False),))
    assert resolve(prompts, chat).call_bounds == (b"<tool_call>\n{", b"</tool_call>")
    assert resolve(prompts, chat, has_grammar=True).call_bounds is None


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_special_markers_are_forced_as_their_own_tokens(tmp_path, make):
    prompts = prompt_tokenizer(tmp_path, make(), special=["<|channel|>", "<|message|>", "<|end|>"])
    added = prompts.tokenizer.added_ids
    budget = resolve(prompts, with_rules(HARMONY_ANALYSIS))
    assert (budget.closer_ids, budget.reopener_id) == ((added["<|end|>"],), added["<|channel|>"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"prefill_instances": 1}], ids=["whole", "split"])
def test_an_engine_that_is_killed_within_the_closer_changes_nothing(llm, tiny, hook, monkeypatch, options):
    params = [limited(budget, n=2, allowed_token_ids=list(FEW)) for budget in (0, 1, 3, 9)]
    expected = llm.chat([QUESTION] * 4, params, **THINKING)
    hook.install(monkeypatch)
    with LLM(tiny, device="cpu", kv_cache_tokens=1024, **options) as victim:
        hook.arm(f"disarm(); os.kill(os.getpid(), {signal.SIGKILL.value})", when=MIDWAY)
        outputs = victim.chat([QUESTION] * 4, params, **THINKING)
        assert victim.status()["restarts"] == 1
    for output, other in zip(outputs, expected, strict=True):
        assert [sample.text for sample in output.outputs] == [sample.text for sample in other.outputs]
        assert all("</think>" in sample.text for sample in output.outputs)
