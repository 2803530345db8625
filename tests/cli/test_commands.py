import shutil
import sys

import pytest

from relight import SamplingParams
from relight.cli import build_parser
from tests.support.processes import RELIGHT, run


@pytest.mark.parametrize("command", [[], ["serve"], ["generate"], ["bench", "offline"]], ids=" ".join)
def test_help_imports_no_torch(command):
    status, output, imports = run([sys.executable, "-X", "importtime", "-m", "relight", *command, "--help"])
    assert (status, output.split()[:2]) == (0, ["usage:", "relight"])
    imported = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "relight.cli" in imported
    assert not imported & {"torch", "transformers", "fastapi"}


def test_generate_prints_the_text_and_nothing_else(tiny, llm, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "my\N{NO-BREAK SPACE}modèle")
    [expected] = llm.generate("The sky", SamplingParams(temperature=0, max_tokens=9), use_tqdm=False)
    flags = ["--temperature=0", "--max-tokens=9", "--device=cpu"]
    assert run([*RELIGHT, "generate", folder, "The sky", *flags]) == (0, expected.outputs[0].text + "\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP library")
@pytest.mark.parametrize(("given", "spins"), [({}, "10000"), ({"OMP_WAIT_POLICY": "passive"}, "0")])
def test_an_engines_threads_wait_briefly_unless_the_user_says_otherwise(tiny, given, spins):
    command = [*RELIGHT, "generate", tiny, "a", "--max-tokens=1", "--device=cpu"]
    status, _, log = run(command, env=given | {"OMP_DISPLAY_ENV": "verbose"})
    assert status == 0
    assert f"GOMP_SPINCOUNT = '{spins}'" in log


def test_flags_are_spelt_as_in_vllm():
    words = "serve --model=m --max_model_len 8K --max-num-seqs=1.5k --no-enable-prefix-caching --dtype half"
    parsed = build_parser().parse_args(words.split())
    assert (parsed.model_flag, parsed.max_model_len, parsed.max_num_seqs) == ("m", 8192, 1500)
    assert (parsed.enable_prefix_caching, parsed.dtype) == (False, "half")


@pytest.mark.parametrize("flag", ["--colour", "--max-model=5", "--max-num-seqs=1.5"])
def test_an_unknown_flag_or_a_malformed_count_is_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["serve", "m", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err
