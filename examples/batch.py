"""Answer several chats at once, with two samples of each."""

from relight import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Name a fruit.", "Why is the sky blue?"]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    outputs = llm.chat(chats, SamplingParams(n=2, temperature=0.7, seed=0, max_tokens=32))

for question, output in zip(QUESTIONS, outputs, strict=True):
    print(question)
    for sample in output.outputs:
        print(f"  {sample.text!r} ({sample.finish_reason})")
