"""How each family of models writes its reasoning and its tool calls. A format is one file, and a row here."""

from relight.text.formats import reasoning
from relight.text.formats.base import ReplyFormat
from relight.text.formats.deepseek import DEEPSEEK
from relight.text.formats.functionary import FUNCTIONARY
from relight.text.formats.gemma4 import GEMMA4
from relight.text.formats.glm import GLM45, GLM47
from relight.text.formats.harmony import HARMONY
from relight.text.formats.hermes import HERMES
from relight.text.formats.llama import LLAMA3
from relight.text.formats.mistral import MISTRAL, NEWER_MISTRAL
from relight.text.formats.phi4_mini import FUNCTOOLS, PHI4_MINI
from relight.text.formats.qwen_xml import QWEN_XML

# The first that recognises a template's sample call is that template's format.
REPLY_FORMATS: tuple[ReplyFormat, ...] = (
    HERMES, QWEN_XML, GLM45, GLM47, GEMMA4, HARMONY, MISTRAL, NEWER_MISTRAL, DEEPSEEK, FUNCTOOLS, PHI4_MINI,
    FUNCTIONARY, LLAMA3,
)  # fmt: skip

# By vLLM's names. Where a name stands for several formats, the template's own is taken, or else the first.
TOOL_CALL_PARSERS: dict[str, tuple[ReplyFormat, ...]] = {
    "deepseek_v3": (DEEPSEEK,),
    "gemma4": (GEMMA4,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "hermes": (HERMES,),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
    "mistral": (MISTRAL, NEWER_MISTRAL),
    "openai": (HARMONY,),
    "phi4_mini_json": (FUNCTOOLS, PHI4_MINI),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
}
REASONING_PARSERS: dict[str, reasoning.ReasoningFormat | None] = {
    **dict.fromkeys(["deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "qwen3"], reasoning.THINK),
    "gemma4": reasoning.GEMMA4_THOUGHT,
    "mistral": reasoning.MISTRAL_THINK,
    "openai_gptoss": reasoning.HARMONY_ANALYSIS,
    "none": None,
}
