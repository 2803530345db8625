"""A start that fails says why in one line, and `run` checks that it leaves no process."""

import re
import socket

import pytest

from tests.support.checkpoints import edited_copy
from tests.support.processes import RELIGHT, run


def check_refused(arguments, pattern):
    # Offline, the hub's client asks no host.
    status, output, log = run([*RELIGHT, *arguments], env={"HF_HUB_OFFLINE": "1"})
    assert (status, output) == (1, "")
    assert re.fullmatch(f"relight: error: .*{pattern}.*\n", log), log


@pytest.mark.parametrize("model", ["nobody/no-such-model", "/no/such/folder"])
def test_a_missing_model(model):
    check_refused(["serve", model, "--port=0"], f"cannot find model '{model}'")


@pytest.mark.parametrize("model", ["two\nlines", "\x1b[2J", "not-utf8-\udcff"])
def test_a_model_name_that_is_not_plain_text(model):
    check_refused(["generate", model, "a"], re.escape(f"a hub id or a folder, got {model!r}"))


def test_an_unsupported_architecture(tiny, tmp_path):
    copy = edited_copy(tiny, tmp_path, architectures=["MambaForCausalLM"])
    check_refused(["serve", copy, "--port=0"], "'MambaForCausalLM' .* is not supported through transformers: ")


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        check_refused(["serve", tiny, "--port", port], f"port {port}: it is in use")


def test_a_cache_that_cannot_fit(tiny):
    check_refused(["serve", tiny, "--port=0", "--kv-cache-tokens=100G"], r"does not fit: .* at most \d+ tokens")


def test_a_length_that_the_cache_cannot_hold(tiny):
    flags = ["--kv_cache_tokens=512", "--max-model-len", "1k"]
    check_refused(["generate", tiny, "a", *flags], "1000 does not fit the KV cache, which holds a sequence of 512")


def test_a_bad_value_is_refused_before_the_model_is_looked_for():
    check_refused(["generate", "/no/such/folder", "a", "--top-p=2"], "top_p must be between 0 and 1, got 2.0")
    check_refused(["serve", "/no/such/folder", "--port=0", "--max-num-seqs=0"], "max_num_seqs must be an integer")
