"""Ten turns in the shapes that Codex 0.177 and Claude Code 2.1 send, with text of our own.

The shapes are those that the two programs sent to a recording server. Each client sends back what the server replied.
"""

import itertools
import json
import uuid

import pytest

from tests.support.agent_model import PATCH
from tests.support.sdk_types import M, R, post

BLOCK_SIZE = 16
REWRITTEN = 1  # The template ends a prompt with a token that it leaves out of the history.


def schema(*names):
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


def function(name, *parameters):
    about = {"description": f"Does {name}.", "strict": False}
    return {"type": "function", "name": name, **about, "parameters": schema(*parameters)}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"The tools for {name}.", "tools": list(tools)}


class Codex:
    TURNS = "#exec", "#patch", "#search", "#goal", "Thanks.", "#pair", "#patch", "Why?", "#goal", "#exec"
    GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}  # noqa: RUF012
    FOUND = namespace("goals", function("get_goal") | {"defer_loading": True})

    def __init__(self, server):
        self.server = server
        self.session = str(uuid.uuid4())
        self.calls = []
        self.items = []
        self.add_message("developer", "You work on a small repository.")
        self.add_message("developer", "<skills>None.</skills>", "<permissions>Read only.</permissions>")
        self.add_message("user", "<environment_context>A shell.</environment_context>")

    def add_message(self, role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        self.items.append({"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": content})

    def ask(self, number, text):
        if number % 4 == 3:
            self.add_message("developer", f"<permissions>They changed in turn {number}.</permissions>")
        self.add_message("user", text)

    def send(self):
        """Send the history, and add the reply and the results of its calls. Return the prompt's size and its hit."""
        tools = [
            function("exec_command", "cmd"),
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": self.GRAMMAR},
            namespace("message_user", function("request_user_input", "question")),
            {
                "type": "tool_search",
                "execution": "client",
                "description": "Finds tools.",
                "parameters": schema("query"),
            },
            {"type": "web_search", "external_web_access": False, "search_content_types": ["text", "image"]},
        ]
        body = {"model": "tiny", "stream": True, "input": self.items, "tools": tools, "tool_choice": "auto"}
        body |= {"parallel_tool_calls": True, "reasoning": {"effort": "medium", "summary": "auto"}, "store": False}
        body |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": self.session}
        body |= {"text": {"verbosity": "low"}, "client_metadata": {"turn_id": str(uuid.uuid4())}}
        events = post(self.server, R, **body)
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
        calls = [item for item in done if "call_id" in item]
        self.items += [*map(self._sent_back, done), *map(self._result, calls)]
        self.calls += calls
        usage = events[-1]["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    def has_results_to_send(self):
        return self.items[-1]["type"].endswith("_output")

    def check_calls(self):
        patch, search, goal = self.calls[1:4]
        assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
        assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "goal"})
        assert (goal["type"], goal["namespace"], goal["name"]) == ("function_call", "goals", "get_goal")
        assert len(self.calls) == 9

    def _sent_back(self, item):
        kept = {name: value for name, value in item.items() if name != "status" or item["type"] == "tool_search_call"}
        return kept | {"encrypted_content": None} if item["type"] == "reasoning" else kept

    def _result(self, call):
        result = {"id": f"fco_{uuid.uuid4()}", "call_id": call["call_id"]}
        if call["type"] == "tool_search_call":
            found = {"status": "completed", "execution": "client", "tools": [self.FOUND]}
            return {"type": "tool_search_output"} | result | found
        return {"type": f"{call['type']}_output", "output": "Exit code 0.\nDone."} | result


class ClaudeCode:
    TURNS = "#read", "Thanks.", "#both", "#find", "#notebook", "Why?", "#read", "#find", "#both", "#notebook"
    CACHED = {"cache_control": {"type": "ephemeral"}}  # noqa: RUF012

    def __init__(self, server):
        self.server = server
        self.calls = []
        self.messages = []
        self.tools = [self._tool("Read", "file_path"), self._tool("ToolSearch", "query")]
        self.tools.append(self._tool("DeferredToolPlaceholder") | {"defer_loading": True})

    def ask(self, number, text):
        texts = [f"<system-reminder>This is turn {number}.</system-reminder>", text]
        self.messages.append({"role": "user", "content": [{"type": "text", "text": each} for each in texts]})
        if number % 4 == 0:
            self.messages.append({"role": "system", "content": f"# Environment\nIt is day {number}."})

    def send(self):
        billing = f"x-anthropic-billing-header: cc_version=2.1.358.456; cc_entrypoint=cli; cch={uuid.uuid4().hex[:5]};"
        system = [{"type": "text", "text": billing}]
        system += [{"type": "text", "text": text} | self.CACHED for text in ("You are an agent.", "\nWork with care.")]
        body = {"model": "tiny", "messages": [*self.messages[:-1], self._marked(self.messages[-1])], "system": system}
        body |= {"tools": self.tools, "metadata": {"user_id": '{"device_id":"1"}'}, "max_tokens": 32000, "stream": True}
        body |= {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
        body |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
        events = post(self.server, M, **body)
        blocks = self._blocks(events)
        self.messages.append({"role": "assistant", "content": blocks})
        if calls := [block for block in blocks if block["type"] == "tool_use"]:
            assert events[-2]["delta"]["stop_reason"] == "tool_use"
            self.messages.append({"role": "user", "content": list(map(self._result, reversed(calls)))})
            self.calls += calls
        usage = events[-2]["usage"]
        assert events[0]["message"]["usage"] == usage | {"output_tokens": 0}
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached, cached

    def has_results_to_send(self):
        return self.messages[-1]["role"] == "user"

    def check_calls(self):
        assert [call["name"] for call in self.calls[:5]] == ["Read", "Read", "Read", "ToolSearch", "NotebookEdit"]
        assert self.calls[4]["input"] == {"notebook_path": "a.ipynb", "new_source": "1 + 1"}
        assert len(self.calls) == 10

    def _tool(self, name, *parameters):
        dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        return {"name": name, "description": f"Does {name}.", "input_schema": dialect | schema(*parameters)}

    def _marked(self, message):
        """Put the cache marker on the last block, which also turns a string into a block for this one request."""
        content = message["content"]
        *others, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return message | {"content": [*others, last | self.CACHED]}

    def _blocks(self, events):
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
        for event in (event for event in events if event["type"] == "content_block_delta"):
            block, delta = blocks[event["index"]], event["delta"]
            if block["type"] == "tool_use":
                block["input"] = json.loads(delta["partial_json"])
            else:
                field = delta["type"].removesuffix("_delta")
                block[field] += delta[field]
        return blocks

    def _result(self, call):
        result = {"type": "tool_result", "tool_use_id": call["id"]}
        if call["name"] != "ToolSearch":
            return result | {"content": "1\tA line.\n2\t"}
        # A tool that has been found joins the request's tools, in the order of their names.
        if self.tools[0]["name"] != "NotebookEdit":
            self.tools.insert(0, self._tool("NotebookEdit", "notebook_path", "new_source") | {"defer_loading": True})
        return result | {"content": [{"type": "tool_reference", "tool_name": "NotebookEdit"}]}


@pytest.mark.parametrize("client", [Codex, ClaudeCode])
def test_every_request_finds_the_prompt_before_it_in_the_cache(agent_server, client):
    agent, counts = client(agent_server), []
    for number, text in enumerate(agent.TURNS):
        agent.ask(number, text)
        counts.append(agent.send())
        while agent.has_results_to_send():
            counts.append(agent.send())
    print(client.__name__, "prompt and cached tokens:", counts)
    agent.check_calls()
    assert len(counts) == 18
    for (earlier_prompt, _), (prompt, cached) in itertools.pairwise(counts):
        assert earlier_prompt - REWRITTEN - BLOCK_SIZE < cached < prompt
