"""Downloads, by the hub's own client from a mirror on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from relight import StartupError
from relight.core.options import EngineOptions
from relight.front.checkpoint import hub

BIN, SAFE = "pytorch_model.bin", "model.safetensors"
SMALL = {"additional_chat_templates/tool_use.jinja", "config.json", "generation_config.json", "tokenizer.json"}
ORIGINAL = {"original/params.json", "original/tokenizer.model", "original/consolidated.safetensors"}


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        if "/org/" in self.path:
            mirror.tokens.append(self.headers["Authorization"])
        listing = re.fullmatch(r"/api/models/org/\w+(?:/revision/(?P<revision>\w+))?", self.path)
        file = re.fullmatch(r"/org/\w+/resolve/(?P<revision>\w+)/(?P<name>.+)", self.path)
        tree = re.fullmatch(r"/api/models/org/\w+/tree/(?P<revision>\w+)\?.*", self.path)
        route = listing or file or (mirror.has_tree and tree)
        if mirror.down or not route or (file and file["name"] not in mirror.files - mirror.lost):
            self.send_error(503 if mirror.down else 404)
            return
        commit = mirror.branches.get(route["revision"] or "main", route["revision"])
        siblings = [{"rfilename": name} for name in sorted(mirror.files)]
        content = json.dumps({"commit": commit})
        body = (
            json.dumps({"id": "org/model", "sha": mirror.listed_commit or commit, "siblings": siblings})
            if listing
            else content
        )
        if tree:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(name)} for name in mirror.files
            ]
            body = json.dumps(entries)
        self.send_response(200)
        for header in {"X-Repo-Commit": commit, "ETag": digest(self.path), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Each file holds the name of its commit."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        server.files, server.lost, server.tokens, server.down = SMALL | {SAFE, "own.py"}, set(), [], False
        server.has_tree, server.listed_commit = True, None
        server.branches = {branch: digest(branch) for branch in ("main", "v1", "v2", "v3")}
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):  # what HF_ENDPOINT sets at import
            monkeypatch.setattr(constants, name, getattr(constants, name).replace(constants.ENDPOINT, url))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch(**settings):
    folder = hub.model_folder(options := EngineOptions("org/model", **settings))
    hub.fetch_weights(options, folder)
    return folder


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_each_download_takes_the_token_the_folder_and_its_own_revision(mirror, tmp_path):
    model = {"revision": "v1", "download_dir": str(tmp_path / "kept"), "hf_token": "secret"}
    draft = {"speculative_model": "org/draft", "speculative_model_revision": "v3"}
    options = EngineOptions("org/model", tokenizer="org/words", tokenizer_revision="v2", **model, **draft)

    folder = hub.model_folder(options)
    folders = [folder, hub.tokenizer_folder(options, folder), hub.draft_folder(options.for_draft())]
    assert [str(each.relative_to(tmp_path / "kept")) for each in folders] == [
        f"models--org--{name}/snapshots/{digest(branch)}"
        for name, branch in [("model", "v1"), ("words", "v2"), ("draft", "v3")]
    ]
    hub.fetch_weights(options, folder)
    assert digest("v1") in (folder / SAFE).read_text()
    assert set(mirror.tokens) == {"Bearer secret"}


def test_weights_come_later_and_from_the_commit_of_the_config(mirror):
    folder = hub.model_folder(options := EngineOptions("org/model"))
    assert names(folder) == SMALL
    mirror.branches["main"] = digest("newer")
    hub.fetch_weights(options, folder)
    assert digest("main") in (folder / SAFE).read_text()


@pytest.mark.parametrize(
    ("offered", "load_format", "fetched"),
    [
        ({SAFE, BIN}, "auto", {SAFE}),
        ({BIN}, "auto", {BIN}),
        ({SAFE, BIN}, "pt", {BIN}),
        ({BIN}, "safetensors", set()),
        ({"gptq-4bit.safetensors"}, "auto", {"gptq-4bit.safetensors"}),
    ],
)
def test_only_one_kind_of_file_is_downloaded(mirror, offered, load_format, fetched):
    mirror.files = SMALL | offered
    assert names(fetch(load_format=load_format)) == SMALL | fetched


def test_a_mirror_needs_no_tree_route(mirror):
    mirror.has_tree = False
    assert names(fetch()) == SMALL | {SAFE}


def test_a_mirrors_listing_may_name_another_commit_than_its_files(mirror, monkeypatch):
    mirror.listed_commit = digest("another")
    assert names(folder := fetch()) == SMALL | {SAFE}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == folder


def test_offline_a_download_that_was_cut_short_is_not_taken_for_the_model(mirror, monkeypatch):
    mirror.lost = {"generation_config.json"}
    with pytest.raises(StartupError, match="404"):
        fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="unset HF_HUB_OFFLINE"):
        fetch()


def test_code_is_downloaded_only_when_trusted(mirror):
    assert "own.py" not in names(fetch())
    assert "own.py" in names(fetch(trust_remote_code=True))


def test_a_mirror_may_leave_out_the_logs_of_training(mirror):
    mirror.lost = {"all_results.json", "trainer_state.json"}
    mirror.files |= mirror.lost
    assert names(fetch()) == SMALL | {SAFE}


def test_a_cache_that_another_program_began_is_completed(mirror):
    hf_hub_download("org/model", "config.json")
    assert names(fetch()) == SMALL | {SAFE}


def test_without_the_hub_the_earlier_download_serves_with_a_warning(mirror, caplog):
    folder = fetch()
    mirror.down = True
    assert fetch() == folder
    assert re.search("did not list 'org/model' .*503.*downloaded before", caplog.text)


def test_the_earlier_download_also_serves_if_the_hub_lists_the_files_and_withholds_them(mirror, caplog):
    folder = fetch()
    mirror.lost = set(mirror.files)
    assert fetch() == folder
    assert "downloaded before" in caplog.text


def test_offline_mode_neither_asks_nor_warns(mirror, monkeypatch, caplog):
    folder = fetch()
    mirror.tokens.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (fetch(), mirror.tokens, caplog.messages) == (folder, [], [])


def test_folders_with_another_copy_of_the_model_are_not_downloaded(mirror):
    mirror.files = SMALL | ORIGINAL | {"gptq-4bit.safetensors"}
    assert names(fetch()) == mirror.files - ORIGINAL


@pytest.mark.parametrize(
    ("left_out", "settings"),
    [
        (ORIGINAL, {}),
        ({"tokenizer.model", "vocab.json", "LICENSE.txt", "params.json", f"{BIN}.index.json"}, {}),
        ({"tokenizer.json"}, {"skip_tokenizer_init": True}),
        ({"own.py"}, {"trust_remote_code": True}),
        ({SAFE}, {}),
    ],
    ids=["original", "other kinds", "an unused tokenizer", "the model's code", "preferred weights"],
)
def test_offline_a_cache_needs_only_the_files_that_are_read(mirror, monkeypatch, left_out, settings):
    mirror.files |= left_out | {BIN}
    cached = snapshot_download("org/model", ignore_patterns=list(left_out))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(fetch(**settings)) == cached


def test_offline_a_commit_whose_files_were_cached_one_by_one_serves(mirror, monkeypatch):
    mirror.files |= {BIN}
    for name in SMALL | {BIN}:
        hf_hub_download("org/model", name, revision=digest("v1"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert names(fetch(revision=digest("v1"))) == SMALL | {BIN}


def test_offline_a_draft_model_needs_no_tokenizer(mirror, monkeypatch):
    cached = snapshot_download("org/draft", allow_patterns=["config.json", SAFE])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(hub.draft_folder(EngineOptions("org/draft"))) == cached


@pytest.mark.skipif(not hasattr(errors, "IncompleteSnapshotError"), reason="this client caches no list of files")
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_offline_a_missing_file_that_would_change_the_outputs_is_named(mirror, monkeypatch, name):
    mirror.files |= {name}
    snapshot_download("org/model", ignore_patterns=[name])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=f"cannot find model .*missing .{name}.*HF_HUB_OFFLINE"):
        fetch()


@pytest.mark.skipif(not hasattr(errors, "IncompleteSnapshotError"), reason="this client caches no list of files")
@pytest.mark.parametrize("name", ["quantize_config.json", "quant_config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("find", [hub.model_folder, hub.draft_folder])
def test_offline_a_file_of_quantization_settings_is_needed_only_if_the_config_has_none(mirror, monkeypatch, name, find):
    mirror.files |= {name}
    cached = Path(snapshot_download("org/model", ignore_patterns=[name]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    quantized = {"quantization_config": {"quant_method": "gptq"}}
    with pytest.raises(StartupError, match=f"missing .{name}"):
        find(EngineOptions("org/model"))
    assert find(EngineOptions("org/model", hf_overrides=quantized)) == cached
    for config in quantized, {"text_config": quantized}:
        (cached / "config.json").write_text(json.dumps(config))
        assert find(EngineOptions("org/model")) == cached


def test_offline_a_model_that_is_not_cached_names_the_variable(mirror, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE") as caught:
        fetch()
    assert ("local_files_only" in str(caught.value), mirror.tokens) == (False, [])


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"down": True}, "503"), ({"files": {"model.gguf"}}, "it has no config"), ({"lost": {SAFE}}, "404")],
)
def test_a_failed_download_names_its_cause(mirror, state, cause):
    vars(mirror).update(state)
    with pytest.raises(StartupError, match=f"cannot find model 'org/model'.*did not give it .*{cause}"):
        fetch()


@pytest.mark.parametrize("kinds", [hub.ADAPTER_WEIGHTS, hub.ADAPTER_WEIGHTS[1:]])
def test_an_adapter_comes_as_its_config_and_then_one_file_of_the_same_commit(mirror, kinds):
    mirror.files = {"adapter_config.json", "optimizer.pt", "checkpoint-9/adapter_model.safetensors", *kinds}
    folder = hub.adapter_folder("org/adapter", options := EngineOptions("org/model", revision="v1"))
    assert names(folder) == {"adapter_config.json"}
    mirror.branches["main"] = digest("newer")
    assert digest("main") in hub.fetch_adapter_weights("org/adapter", folder, options).read_text()
    assert names(folder) == {"adapter_config.json", kinds[0]}
