"""The product has exactly what tests/surface.txt lists. Each command's own test checks the file that it writes."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import re
import typing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import relight
from relight import entrypoints
from relight.bench.profile.file import read_profile, write_profile
from relight.bench.serve.run import measure, sweep
from relight.cli import build_parser
from relight.core import outputs
from relight.dropin import beam_search
from relight.dropin.flags import add_engine_options
from relight.dropin.names import MODULE_ALIASES
from tests.support import surface

INTERNAL = {
    "identity",
    "chat_template_for",
    "stats",
    "adapters_in_use",
    "submit",
    "prepare",
    "pooling_processor",
    "accept",
    "fatal_error",
    "forget_prefixes",
    "randomize_seeds",
    "width",
    "as_sampling_params",
}
RETURNED = outputs.RequestMetrics, beam_search.BeamSearchOutput, beam_search.BeamSearchSequence
GENERATING = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate"
PROFILE_1 = surface.TESTS / "bench/profile-version-1.json"


def call(name, function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    waits = "await " * inspect.iscoroutinefunction(function) + "async for " * inspect.isasyncgenfunction(function)
    return waits + name + re.sub(r"<([\w.]+): \d+>", r"\1", str(inspect.Signature(parameters)))


def class_entries(kind):
    name = kind.__name__
    if issubclass(kind, enum.Enum):
        return [f"{name}.{member}" for member in kind.__members__]
    if issubclass(kind, Exception):
        attributes = [f"{name}.{each}" for each in vars(kind) if each[0] != "_"]
        return [f"class {name}({', '.join(base.__name__ for base in kind.__bases__)})", *attributes]
    if typing.is_typeddict(kind):
        return [f"{name}[{key!r}]" for key in kind.__annotations__]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    base = {relight.LLM: relight.LLMEngine, relight.FlexibleArgumentParser: argparse.ArgumentParser}.get(kind, object)
    inherited = set(dir(base))
    names = [each for each in dir(kind) if each[0] != "_" and each not in INTERNAL | fields | inherited]
    members = {f"{name}.{each}": getattr(kind, each) for each in names}
    return [call(name, kind), *(call(path, each) if callable(each) else path for path, each in members.items())]


def python_entries():
    for name in relight.__all__:
        if (value := getattr(relight, name)).__name__ != name:
            yield f"{name} = {value.__name__}"
        else:
            yield from class_entries(value) if inspect.isclass(value) else [call(name, value)]
    for kind in RETURNED:
        yield from class_entries(kind)
    yield from (call(f"{each.__module__}.{each.__name__}", each) for each in (measure, sweep))


def modules():
    programs = pkgutil.walk_packages(entrypoints.__path__, "relight.entrypoints.")
    aliases = [importlib.import_module(f"relight.{alias}").__name__ for alias in MODULE_ALIASES]
    return ["relight", *aliases] + [f"python -m {each.name}" for each in programs if not each.ispkg]


def flags(parser, hidden=False):
    """The positional arguments, and each flag with its other names and its choices."""
    actions = [each for each in parser._actions if each.dest != "help" and (each.help == argparse.SUPPRESS) == hidden]
    if positional := [each.metavar for each in actions if not each.option_strings]:
        yield " ".join(positional)
    for action in filter(lambda each: each.option_strings, actions):
        names = "/".join(name for name in action.option_strings if not name.startswith("--no-"))
        yield f"{names} {'|'.join(map(str, action.choices or ()))}".strip()


def commands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (each for child in action.choices.values() for each in commands(child))


def flag_sections():
    add_engine_options(engine := argparse.ArgumentParser())
    sections = {"Engine flags": list(flags(engine)), "Flags of vLLM and DistServe": list(flags(engine, hidden=True))}
    shared = {flag for listed in sections.values() for flag in listed}
    for command in commands(build_parser()):
        own = [*flags(command), *flags(command, hidden=True)]
        if command.prog == "relight serve":
            sections["Flags of vLLM's server"] = [flag for flag in flags(command, hidden=True) if flag not in shared]
            own = [flag for flag in own if flag not in sections["Flags of vLLM's server"]]
        if command.prog == "relight run-batch":  # Those of vLLM's server that do not concern HTTP apply to it too.
            own = [flag for flag in own if flag not in sections["Flags of vLLM's server"]]
        if shared <= set(own):
            own = [flag for flag in own if flag not in shared] + ["engine flags"]
        sections[command.prog] = own
    return sections


def route_sections(server):
    spec, routes, bodies = server.http.get("/openapi.json").json(), [], {}
    for path, methods in spec["paths"].items():
        routes += [f"{method.upper()} {path}" for method in methods]
        if "requestBody" in methods.get("post", ()):
            [schema] = (each["schema"] for each in methods["post"]["requestBody"]["content"].values())
            schema = spec["components"]["schemas"][schema["$ref"].split("/")[-1]] if "$ref" in schema else schema
            bodies[path] = [name + "!" * (name in schema.get("required", ())) for name in schema["properties"]]
    routes += [f"GET {path}" for path in ("/openapi.json", "/docs") if server.http.get(path).is_success]
    shared = [name for name in bodies[GENERATING[0]] if all(name in bodies[path] for path in GENERATING)]
    for path, names in bodies.items():
        if set(shared) <= set(names):
            bodies[path] = [name for name in names if name not in shared] + ["shared fields"]
    return {"Routes": routes, "Shared fields": shared} | {f"Body of {path}": names for path, names in bodies.items()}


def reply_sections(server):
    """The official clients' tests check the replies of OpenAI's and Anthropic's routes."""
    scored = server.post("/generate", prompt="a", max_tokens=2, logprobs=0, prompt_logprobs=0)
    return {
        "Reply of /status": surface.keys(server.status()),
        "Reply of /generate": [*scored, *(f"lifetime_events.{key}" for key in scored["lifetime_events"][0])],
        "Events of /generate": [each["event_type"] for each in scored["lifetime_events"]],
        "Reply of /tokenize": list(server.post("/tokenize", prompt="a")),
    }


def metric_sections(server):
    sections = {"Gauges": [], "Counters": [], "Histograms": []}
    server.http.get("/health")  # The HTTP metrics have no series until a request has ended.
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith(("process_", "python_")):  # These are the Prometheus client's own.
            continue
        labels, usual = set(family.samples[0].labels) - {"le"}, {"model_name", "engine"}
        own = "" if labels == usual else "{" + ", ".join(sorted(labels)) + "}"
        sections[f"{family.type.title()}s"].append(family.name + "_total" * (family.type == "counter") + own)
    return sections


def test_the_python_names_and_arguments():
    surface.check("Names and arguments", list(python_entries()))
    surface.check("Modules", modules())
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", relight.__version__)


def test_the_flags():
    for heading, found in flag_sections().items():
        surface.check(heading, found)
    assert surface.headings("relight") == {name for name in flag_sections() if name.startswith("relight")}


def test_each_engine_flag_is_a_keyword():
    entries = surface.listed("Engine flags") | surface.listed("Flags of vLLM and DistServe")
    keywords = {re.match(r"--([\w-]+)", entry)[1].replace("-", "_"): None for entry in entries}
    assert vars(relight.EngineArgs("a", **keywords)) == {"model": "a"} | keywords


@pytest.mark.parametrize("sections", [route_sections, reply_sections, metric_sections])
def test_what_a_server_answers(server, sections):
    for heading, found in sections(server).items():
        surface.check(heading, found)


def test_a_profile_of_version_1_opens_whole(tmp_path):
    write_profile(read_profile(PROFILE_1), again := tmp_path / "again.json")
    assert json.loads(again.read_text()) == json.loads(PROFILE_1.read_text())
    surface.check("File of bench profile", surface.keys(json.loads(again.read_text())))


def test_the_manual_explains_each_own_name_and_flag():
    manual = "".join(page.read_text() for page in surface.TESTS.parent.glob("docs/*.md"))
    own = [listed for heading, listed in flag_sections().items() if not heading.startswith("Flags of vLLM")]
    names = [re.match(r"[\w-]+", flag)[0] for listed in own for flag in listed if flag.startswith("--")]
    assert [name for name in names + relight.__all__ if not re.search(rf"(?<![\w-]){name}(?![\w-])", manual)] == []
