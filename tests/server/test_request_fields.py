"""Every request field that the SDKs or vLLM define is honoured, harmless or refused, or else gets a notice.

The tables in `fields/` put each field into a class. These tests check that the tables are complete, and that the
server treats each field as its class says.
"""

import dataclasses
import re
import tomllib
import typing
from pathlib import Path

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import completion_create_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from pydantic import ValidationError
from typing_extensions import get_type_hints, is_typeddict

from relight import InvalidRequestError
from relight.server import field_rules
from relight.server.anthropic.body import CountBody, MessagesBody
from relight.server.errors import describe
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.completions_body import CompletionBody
from relight.server.openai.responses.body import ResponsesBody
from relight.server.tokens import DetokenizeBody, TokenizeBody
from relight.text.chat import Conversation, render
from relight.text.tokenizer import Tokenizer
from tests.server.fields import anthropic_routes, openai_routes
from tests.server.fields.classes import Harmless, Holds, Honoured, HonouredByRoute, Noticed, Place, Refused, Tag, cases
from tests.support.surface import TESTS

C, H, R, M = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
BODIES = {C: CompletionBody, H: ChatBody, R: ResponsesBody, M: MessagesBody, COUNT: CountBody}
BODIES |= {"/tokenize": TokenizeBody, "/detokenize": DetokenizeBody}
ROOTS = {
    C: Holds(openai_routes.COMPLETION, vllm=["CompletionRequest"]),
    H: Holds(openai_routes.CHAT, vllm=["ChatCompletionRequest"]),
    R: Holds(openai_routes.RESPONSES, vllm=["ResponsesRequest"]),
    M: Holds(anthropic_routes.MESSAGES, vllm=["AnthropicMessagesRequest"]),
    COUNT: Holds(anthropic_routes.COUNT, vllm=["AnthropicCountTokensRequest"]),
    "/tokenize": Holds(openai_routes.TOKENIZE, vllm=["TokenizeCompletionRequest", "TokenizeChatRequest"]),
    "/detokenize": Holds(openai_routes.DETOKENIZE, vllm=["DetokenizeRequest"]),
}
SDK_TYPES = {
    C: [completion_create_params.CompletionCreateParamsStreaming],
    H: [chat_params.CompletionCreateParamsStreaming],
    R: [each.ResponseCreateParamsStreaming for each in (response_create_params, beta_response_params)],
    M: [each.MessageCreateParamsStreaming for each in (message_create_params, beta_message_params)],
    COUNT: [each.MessageCountTokensParams for each in (message_count_tokens_params, beta_count_params)],
}
VLLM = tomllib.loads((Path(__file__).parent / "fields/vllm.toml").read_text())
PLACES = {route: Place(route, "", holds, lambda body: body) for route, holds in ROOTS.items()}
CASES = [case for place in PLACES.values() for case in cases(place)]
# The calls are in a known format, so that no message is rewritten to fit the template.
SHOWS_ALL = (
    "{% for m in messages %}{% for key in m if key != 'tool_calls' %}{{ key }}={{ m[key] }};{% endfor %}"
    "{% for call in m.tool_calls or () %}{{ call.id }};{{ call.type }};"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
WHAT_TO_DO = (
    "These fields have no class. Read what each means. Then declare it in its body under src/relight/server and honour "
    "it, or give it a rule in that body's RULES and list it in docs/request-fields.md. Last, class it in "
    "tests/server/fields"
)


def of_class(*classes):
    return pytest.mark.parametrize("case", [case for case in CASES if isinstance(case.verdict, classes)], ids=str)


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    for log in field_rules.unknown_fields, field_rules.notices:
        monkeypatch.setattr(log, "_logged", set())


@pytest.fixture(scope="module")
def translate(tiny):
    """Give a function that returns all that a request's body hands to the input processor."""
    tokenizer = Tokenizer(tiny)

    def translate(route, request):
        body, parts = BODIES[route].model_validate(request), {}
        settled = {"max_tokens": body.output_limit(), "logprobs": body.num_top_logprobs(20)} if route == H else {}
        if route == R:
            settled = {"max_tokens": body.output_limit(), "logprobs": body.num_top_logprobs(20)}
        if route in (C, H, R, M):
            parts["params"] = body.sampling_params({}, **settled)
            parts["settings"] = body.prompts() if route == C else body.prompt_settings()
        if hasattr(body, "chat_request"):
            chat = body.chat_request()
            shown = render(tokenizer, Conversation(chat.messages, template=SHOWS_ALL))
            parts["chat"] = dataclasses.replace(chat, messages=shown)
        return parts

    return translate


def refusal(translate, route, request):
    """Return the message of the 400 that a request gets, or None if it is accepted."""
    try:
        translate(route, request)
    except (ValidationError, InvalidRequestError) as error:
        status, body = describe(error, route)
        assert status == 400
        return body["error"]["message"]
    return None


ASK = [{"role": "user", "content": "a"}]
SMALLEST = {C: {"prompt": "a"}, H: {"messages": ASK}, R: {"input": "a"}, M: {"messages": ASK, "max_tokens": 9}}


@pytest.mark.parametrize(
    ("fields", "stop"),
    [
        ({"stop_sequences": ["a", "b"], "stop": ["b", "c"]}, ["a", "b", "c"]),
        ({"stop_sequences": ["a"], "stop": "bc"}, ["a", "bc"]),
        ({"stop_sequences": [], "stop": "bc"}, ["bc"]),
        ({"stop_sequences": ["a"]}, ["a"]),
    ],
)
def test_a_message_ends_at_the_stop_strings_of_both_fields(translate, fields, stop):
    assert list(translate(M, SMALLEST[M] | fields)["params"].stop) == stop


def two_budgets(number):
    return {"thinking": {"type": "enabled", "budget_tokens": 1}, "thinking_token_budget": number}


def two_limits(number):
    return {"max_output_tokens": 1, "max_tokens": number}


def two_schemas(number):
    nested = {"schema": {"const": 1}}
    return {"response_format": {"type": "json_schema", "json_schema": nested, "schema": {"const": number}}}


def two_patterns(number):
    own = {"json_object": True, "whitespace_pattern": " "}
    return {"structured_outputs": own, "guided_whitespace_pattern": " " * number}


def two_reasonings(number):
    answer = {"role": "assistant", "content": "b", "reasoning": "1", "reasoning_content": str(number)}
    return {"messages": [*ASK, answer, *ASK]}


@pytest.mark.parametrize(
    ("route", "fields"), [(M, two_budgets), (R, two_limits), (H, two_schemas), (C, two_patterns), (H, two_reasonings)]
)
def test_two_spellings_of_a_field_must_agree(translate, route, fields):
    assert refusal(translate, route, SMALLEST[route] | fields(1)) is None
    assert re.search("is another name for .*, and they differ", refusal(translate, route, SMALLEST[route] | fields(2)))


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (H, {"reasoning_effort": "low"}),
        (R, {"reasoning": {"effort": "low"}}),
        (M, {"output_config": {"effort": "low"}}),
    ],
)
@pytest.mark.parametrize("effort", ["low", "high"])
def test_a_field_that_the_templates_variables_override_gets_a_notice(translate, caplog, route, fields, effort):
    request = SMALLEST[route] | fields | {"chat_template_kwargs": {"reasoning_effort": effort}}
    assert translate(route, request)["chat"].variables == {"reasoning_effort": effort}
    assert ("chat_template_kwargs.reasoning_effort overrides" in caplog.text) == (effort == "high")


@pytest.mark.parametrize("thinking", ["same", "other"])
def test_thinking_parts_that_a_reasoning_field_overrides_get_a_notice(translate, caplog, thinking):
    answer = {"role": "assistant", "content": [{"type": "thinking", "thinking": thinking}], "reasoning": "same"}
    translate(H, {"messages": [*ASK, answer, *ASK]})
    assert ("thinking parts have no effect" in caplog.text) == (thinking == "other")


def objects_in(hint):
    if is_typeddict(hint):
        return [hint]
    return [each for inner in typing.get_args(hint) for each in objects_in(inner)]


def literals_in(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [each for inner in typing.get_args(hint) for each in literals_in(inner)]


def stands_for(shape, hints):
    for key in "type", "role":
        kinds = set(literals_in(hints.get(key)))
        if kinds and not kinds & {shape.sample.get(key), *shape.also}:
            return False
    return True


def unclassed(translate, place, sdk_type):
    """Yield the path of each field in and below an SDK's type that has no class."""
    hints = get_type_hints(sdk_type)
    shape = next((shape for shape in place.holds.shapes if stands_for(shape, hints)), None)
    if shape is None and place.holds.enumerated:
        return
    if shape is None:
        for kind in literals_in(hints.get("type")) or [None]:
            message = refusal(translate, place.route, place.request({"type": kind})) if kind else None
            if "type" not in (message or ""):  # It must be refused for its type, and not for a field that is missing.
                yield f"{place.path}<{kind or sdk_type.__name__}>"
        return
    for name, hint in hints.items():
        verdict, inner_types = shape.fields.get(name), objects_in(hint)
        if isinstance(verdict, Holds):
            for inner_type in inner_types:
                yield from unclassed(translate, place.inner(shape, name), inner_type)
        elif verdict is None:
            yield place.path_of(shape, name)
        elif isinstance(verdict, Honoured | HonouredByRoute) and inner_types and name != "input_schema":
            yield place.path_of(shape, name) + ".*"


def places_below(place):
    yield place
    for shape in place.holds.shapes:
        for name, verdict in shape.fields.items():
            if isinstance(verdict, Holds):
                yield from places_below(place.inner(shape, name))


@pytest.mark.parametrize("route", SDK_TYPES)
def test_every_field_of_the_installed_sdks_has_a_class(translate, route):
    missing = {path for sdk_type in SDK_TYPES[route] for path in unclassed(translate, PLACES[route], sdk_type)}
    assert not missing, f"{WHAT_TO_DO}: {sorted(missing)}"


def test_a_field_that_an_sdk_adds_is_found_at_any_depth(translate):
    class Reasoning(typing.TypedDict):
        effort: str
        depth: int

    class Request(typing.TypedDict):
        reasoning: Reasoning | None
        colour: str

    assert list(unclassed(translate, PLACES[R], Request)) == ["reasoning.depth", "colour"]


def test_every_field_of_vllm_has_a_class():
    missing, compared = [], set()
    for place in (each for root in PLACES.values() for each in places_below(root)):
        classed = {name for shape in place.holds.shapes for name in shape.fields}
        for owner in place.holds.vllm:
            compared.add(owner)
            missing += [f"{place.route} {owner}.{name}" for name in VLLM[owner].split() if name not in classed]
    assert not missing, f"{WHAT_TO_DO}: {missing}"
    assert compared == VLLM.keys()


@pytest.mark.parametrize("route", BODIES)
def test_every_field_that_a_body_declares_or_has_a_rule_for_has_a_class(route):
    [shape] = ROOTS[route].shapes
    assert {*BODIES[route].model_fields, *BODIES[route].RULES} == shape.fields.keys()


@of_class(Honoured)
def test_an_honoured_field_changes_the_translated_request(translate, case, caplog):
    route = case.place.route
    assert translate(route, case.baseline()) == translate(route, case.baseline())
    assert translate(route, case.request(case.verdict.value)) != translate(route, case.baseline())
    assert caplog.messages == []


@of_class(HonouredByRoute)
def test_a_field_that_a_route_honours_changes_the_reply(scripted, case):
    def reply(request, status=200):
        response = scripted.http.post(case.place.route, json=request)
        assert response.status_code == status, response.text
        return re.sub(r'[0-9a-f]{24,}|"(created\w*|cache\w*_tokens|input_tokens)":\s*\d+', "", response.text)

    baseline = reply(case.baseline())
    assert reply(case.baseline()) == baseline
    assert reply(case.request(case.verdict.value), case.verdict.status) != baseline


@of_class(Tag)
def test_an_unknown_kind_of_object_is_not_taken_for_a_known_one(translate, case):
    route, request = case.place.route, case.request("unknown")
    assert refusal(translate, route, request) or translate(route, request) != translate(route, case.baseline())


@of_class(Harmless)
def test_a_harmless_field_is_accepted_in_silence_and_reaches_nothing(translate, case, caplog):
    route, request = case.place.route, case.request(case.verdict.value)
    assert translate(route, request) == translate(route, case.baseline())
    assert caplog.messages == []
    if not case.verdict.declared:  # Chat messages are kept as they came, and the translation has shown all of them.
        bodies = [BODIES[route].model_validate(each) for each in (request, case.baseline())]
        raw = {"messages"} if route in (H, "/tokenize") else set()
        assert bodies[0].model_dump(exclude=raw) == bodies[1].model_dump(exclude=raw)


@of_class(Refused)
def test_a_refused_field_is_refused_by_name(translate, case):
    message = refusal(translate, case.place.route, case.request(case.verdict.value))
    assert message is not None
    assert case.name in message.partition(":")[0]


@of_class(Noticed)
def test_a_field_with_no_effect_gets_one_notice(translate, case, caplog):
    for _ in range(2):
        translate(case.place.route, case.request(case.verdict.value))
    [notice] = caplog.messages
    assert f"{case.name}' has no effect: " in notice


@of_class(Refused, Noticed)
def test_null_and_the_values_that_change_nothing_are_accepted_in_silence(translate, case, caplog):
    route = case.place.route
    assert translate(route, case.request(None)) == translate(route, case.baseline())
    for value in case.verdict.neutral:
        assert refusal(translate, route, case.request(value)) is None
    assert caplog.messages == []


def test_the_manual_lists_each_field_that_is_not_honoured_under_its_class():
    sections = dict(
        re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (TESTS.parent / "docs/request-fields.md").read_text(), re.M | re.S)
    )
    headings = {Harmless: "Harmless fields", Refused: "Refused fields", Noticed: "Fields that get a notice"}
    missing = set()
    for case in CASES:
        heading = headings.get(type(case.verdict))
        if heading and not re.search(rf"[`.]{case.name}`", sections[heading]):
            missing.add((heading, case.name))
    assert not missing
