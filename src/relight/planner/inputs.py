"""Reads a scenario: the model's config, the profile and the workload's lengths."""

import math
import random
import re
from pathlib import Path
from typing import Any

from relight.bench.profile.file import Profile, read_profile
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.run import load_tokenizer, request_runs
from relight.bench.serve.synthetic import random_lengths
from relight.core.declared import flag_of
from relight.core.errors import RelightError
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.quantization import FLAG_SYNONYMS
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.hub import model_folder
from relight.planner.options import PlanOptions
from relight.planner.scenario import Scenario
from relight.planner.timing.fit import fit_profile
from relight.planner.timing.shape import is_profiled
from relight.planner.workload import Workload

SHIPPED = Path(__file__).with_name("profiles")
SAMPLE = {"random": 4096, "sharegpt": 1000, "custom": 1000}  # requests; a trace goes through them again and again


def read_scenario(model: str, options: PlanOptions, workload_options: dict[str, Any]) -> Scenario:
    """`workload_options` are keywords of `relight bench serve`."""
    requests = ServeOptions.from_keywords(_with_sample(workload_options))
    profiles = find_profiles(options.profile)
    served = EngineOptions(model, hf_token=options.hf_token)
    spec = describe_model(model_folder(served), impl="relight", image_options=served)
    own = (each for each in profiles if is_profiled(spec, each.model) and not _find_mismatch(spec, each))
    profile = next(own, profiles[0])
    if mismatch := _find_mismatch(spec, profile):
        raise RelightError(mismatch)
    workload = _workload(requests, spec)
    if workload.longest > spec.max_positions:
        raise RelightError(
            f"the workload's longest request has {workload.longest} tokens, and the model has {spec.max_positions} "
            "positions; shorten the requests"
        )
    return Scenario(spec, profile, fit_profile(profile), workload, options, requests.seed)


def find_profiles(name: str) -> list[Profile]:
    """Read a file's profile, or a card's shipped ones. The first of those serves every model that has none."""
    shipped = {file.stem: [file, *sorted(SHIPPED.glob(f"{file.stem}/*.json"))] for file in SHIPPED.glob("*.json")}
    if name not in shipped and not Path(name).expanduser().exists():
        raise RelightError(
            f"there is no profile {name!r}: Relight ships {', '.join(shipped)}; `relight bench profile` makes more"
        )
    return [read_profile(file) for file in shipped.get(name) or [Path(name).expanduser()]]


def _with_sample(given: dict[str, Any]) -> dict[str, Any]:
    kind = given.get("dataset_name", "random")
    if kind == "random" and (unused := sorted(given.keys() & {"tokenizer", "trust_remote_code"})):
        raise RelightError(f"{flag_of(unused[0])} has no effect with --dataset-name random")
    turns = given.get("random_turns", 1)
    return given | {"num_prompts": math.ceil(SAMPLE[kind] / max(turns, 1)) * max(turns, 1)}


def _find_mismatch(spec: ModelSpec, profile: Profile) -> str | None:
    """Say why a profile is of other kernels than this model takes, if it is. Other sizes can be extrapolated."""
    model, engine = profile.model, profile.engine
    flag = str(engine.options.get("quantization", ""))
    found = re.search(r"\((.*) weights", engine.types)
    profiled = set(found[1].split()) if found else set()  # a method and its kinds of number, such as gptq and int4
    if stored := spec.quantization:
        kinds = sorted({rule.scheme.numbers for rule in stored.rules if rule.scheme} - {stored.method})
        weights = " ".join([stored.method, *kinds])
        is_alike = stored.method in profiled and profiled <= {stored.method, *kinds}
    else:
        weights = FLAG_SYNONYMS.get(flag, flag)
        is_alike = weights in profiled if weights else not profiled
    if not is_alike:
        return (
            f"the profile is of {engine.types}, and this model's weights are {weights or 'not quantized'}; "
            "make one for it with `relight bench profile`"
        )
    if model.has_experts and not is_profiled(spec, model):
        return f"the profile is of {model.name}, which has experts, so it holds for that model alone"
    return None


def _workload(options: ServeOptions, spec: ModelSpec) -> Workload:
    if options.dataset_name == "random":
        lengths = random_lengths(random.Random(options.seed), options)
        return Workload(lengths, options.random_prefix_len, options.random_turns, options.think_time)
    if not options.tokenizer and not any(Path(spec.folder).glob("tokenizer*")):
        raise RelightError("a data set's tokens have to be counted, and this model has no tokenizer; give --tokenizer")
    tokenizer = load_tokenizer(options.tokenizer or spec.folder, options)
    requests = next(request_runs(options, tokenizer))
    return Workload([(len(tokenizer.encode(str(each.prompt))) or 1, each.max_tokens) for each in requests])
