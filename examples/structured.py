"""Get a reply that fits a pydantic model."""

from typing import Literal

from pydantic import BaseModel

from relight import LLM, SamplingParams, StructuredOutputsParams


class City(BaseModel, extra="forbid"):  # or the schema lets the model add keys of its own
    name: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=City))
    [output] = llm.chat([{"role": "user", "content": "What is the capital of France? Answer in JSON."}], params)

print(repr(City.model_validate_json(output.outputs[0].text)))
