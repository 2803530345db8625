"""Get a reply that fits a pydantic model."""

from typing import Literal

from pydantic import BaseModel

from relight import LLM, SamplingParams, StructuredOutputsParams


class Review(BaseModel, extra="forbid"):  # or the schema lets the model add keys of its own
    sentiment: Literal["positive", "negative"]
    stars: Literal[1, 2, 3, 4, 5]


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=Review))
    [output] = llm.chat([{"role": "user", "content": "Rate this review as JSON: A wonderful film!"}], params)

print(repr(Review.model_validate_json(output.outputs[0].text)))
