"""Stream a reply from `relight serve` with OpenAI's SDK. `OPENAI_BASE_URL` names another server."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the capital of France?"}]

for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=64, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
