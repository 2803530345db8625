from relight.core.options import EngineOptions
from relight.front.checkpoint import hub


def test_each_download_takes_the_token_the_folder_and_its_own_revision(tmp_path, monkeypatch):
    asked = []

    def download(name, revision, cache_dir, token, **_):
        assert (cache_dir, token) == ("kept", "secret")
        asked.append((name, revision))
        return tmp_path / "commit"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = {"revision": "v1", "load_format": "safetensors", "download_dir": "kept", "hf_token": "secret"}
    draft = {"speculative_model": "org/draft", "speculative_model_revision": "v3"}
    options = EngineOptions("org/model", tokenizer="org/words", tokenizer_revision="v2", **model, **draft)

    folder = hub.model_folder(options)
    hub.tokenizer_folder(options, folder)
    hub.model_folder(options.for_draft())
    hub.fetch_weights(options, folder)
    assert asked[:3] == [("org/model", "v1"), ("org/words", "v2"), ("org/draft", "v3")]
    assert set(asked[3:]) == {("org/model", "commit")}
