"""Weight files that change after the start: every later engine gets the first weights, or names the changed file."""

import contextlib
import dataclasses
import json
import os
import shutil
import zlib

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from relight import StartupError
from relight.core import pinned
from relight.engine.startup.device import choose_platform
from relight.engine.startup.rank_memory import blank_models
from relight.front.checkpoint.weights import pin_weights
from relight.models.loading import checkpoint
from relight.models.weights import materialize
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, describe
from tests.support.faults import hit, pid_of
from tests.support.processes import Server, wait_until

SAFE = "model.safetensors"
LAYOUTS = {  # the last file has the head
    "safetensors": [SAFE],
    "shards": ["model-1.safetensors", "model-2.safetensors"],
    "pickle": ["pytorch_model.bin"],
    "legacy pickle": ["pytorch_model.bin"],
}
HEAD = "lm_head.weight"
ANY_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)


def save(tiny, folder, layout="safetensors", sign=1):
    """Save the tiny model with its head times `sign`, and return the file that has the head."""
    folder.mkdir(exist_ok=True)
    shutil.copy(tiny / "config.json", folder)
    tensors, file = load_file(tiny / SAFE), folder / LAYOUTS[layout][-1]
    head = {HEAD: tensors.pop(HEAD) * sign}
    if layout == "shards":
        save_file(tensors, folder / LAYOUTS[layout][0])
        save_file(head, file)
        places = dict.fromkeys(tensors, LAYOUTS[layout][0]) | {HEAD: file.name}
        (folder / f"{SAFE}.index.json").write_text(json.dumps({"weight_map": places}))
    elif layout == "safetensors":
        save_file(tensors | head, file)
    else:
        torch.save(tensors | head, file, _use_new_zipfile_serialization=layout == "pickle")
    return file


def overwrite(file, source):
    """Write in place, and put the modification time back."""
    before = file.stat()
    file.write_bytes(source.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


class Started:
    """What a front holds once it has started."""

    def __init__(self, open_files, folder, **options):
        self.options, spec = describe(folder, options)
        self.spec = pin_weights(spec, self.options, open_files)

    def move_to_another_machine(self, held_path):
        files = [
            replace(file, held_path=str(held_path), stamp=replace(file.stamp, inode=0, ctime_ns=0))
            for file in self.spec.weight_files
        ]
        self.spec = replace(self.spec, weight_files=files)

    @torch.inference_mode()
    def load_heads(self, rank=0):
        """Load the models as a new engine does, and return their heads."""
        platform = dataclasses.replace(choose_platform(self.options, self.spec, []), packs_for_cpu=False)
        blanks = blank_models(self.options, self.spec, platform, rank=rank)
        for blank in blanks:
            blank.load(lambda tensors: [materialize(tensor, platform.device) for tensor in tensors])
        return [blank.model.lm_head.weight for blank in blanks]


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(pinned, "CHECKSUM_BYTES", 50_000)  # so that a file has several
    with contextlib.ExitStack() as open_files:
        yield lambda folder, **options: Started(open_files, folder, **options)


@pytest.fixture
def head(tiny):
    return load_file(tiny / SAFE)[HEAD]


@ANY_LAYOUT
@pytest.mark.parametrize("change", ["replace", "move", "delete", "touch"])
def test_the_first_weights_outlast(tiny, head, tmp_path, start, layout, change):
    file, other = save(tiny, tmp_path / "model", layout), save(tiny, tmp_path / "other", layout, -1)
    started = start(file.parent)
    if change == "replace":
        other.replace(file)
    elif change == "move":
        file.parent.rename(tmp_path / "moved")
    elif change == "delete":
        shutil.rmtree(file.parent)
    else:
        file.touch()
        file.chmod(0o400)
    assert torch.equal(started.load_heads()[0], head)


@ANY_LAYOUT
def test_a_file_overwritten_in_place_is_named_until_it_is_put_back(tiny, head, tmp_path, start, layout):
    file, other = save(tiny, tmp_path / "model", layout), save(tiny, tmp_path / "other", layout, -1)
    started, backup = start(file.parent), shutil.copy(file, tmp_path / "backup")
    overwrite(file, other)
    with pytest.raises(StartupError, match=f"^{file} differs from the file that Relight started with"):
        started.load_heads()
    backup.replace(file)
    assert torch.equal(started.load_heads()[0], head)


@pytest.mark.parametrize("place", [0.3, 1.0])
def test_one_changed_bit_is_found(tiny, tmp_path, start, place):
    file = save(tiny, tmp_path / "model")
    started, content = start(file.parent), bytearray(file.read_bytes())
    content[int(place * (len(content) - 1))] ^= 1
    (tmp_path / "other").write_bytes(content)
    overwrite(file, tmp_path / "other")
    with pytest.raises(StartupError, match="differs"):
        started.load_heads()


def test_a_new_index_and_a_preferred_file_are_not_looked_at(tiny, head, tmp_path, start):
    started = start(save(tiny, tmp_path, "shards").parent)
    save(tiny, tmp_path, sign=-1)
    (tmp_path / f"{SAFE}.index.json").write_text(json.dumps({"weight_map": {HEAD: SAFE}}))
    assert torch.equal(started.load_heads()[0], head)


def test_a_link_of_the_hubs_cache_may_be_pointed_at_another_blob(tiny, head, tmp_path, start):
    link = save(tiny, tmp_path / "snapshot")
    link.symlink_to(link.rename(tmp_path / "blob"))
    started = start(link.parent)
    for file in link, tmp_path / "blob":
        file.unlink()
    link.symlink_to(save(tiny, tmp_path / "other", sign=-1))
    assert torch.equal(started.load_heads()[0], head)


def test_the_draft_models_weights_are_pinned_too(tiny, head, tmp_path, start):
    file, other = save(tiny, tmp_path / "draft"), save(tiny, tmp_path / "other", sign=-1)
    started = start(tiny, speculative_model=file.parent)
    assert torch.equal(started.load_heads()[1], head)
    overwrite(file, other)
    with pytest.raises(StartupError, match=f"draft model .*{file} differs"):
        started.load_heads()


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_checks_the_files(tiny, tmp_path, start, rank):
    file = save(tiny, tmp_path / "model")
    started = start(file.parent, tensor_parallel_size=2)
    overwrite(file, save(tiny, tmp_path / "other", sign=-1))
    with pytest.raises(StartupError, match="differs"):
        started.load_heads(rank)


def test_another_machine_needs_a_copy_with_the_same_bytes(tiny, head, tmp_path, start):
    file = save(tiny, tmp_path / "model")
    started = start(file.parent)
    os.mkfifo(tmp_path / "a pipe of some other process")
    started.move_to_another_machine(tmp_path / "a pipe of some other process")
    assert torch.equal(started.load_heads()[0], head)
    save(tiny, tmp_path / "other", sign=-1).replace(file)
    with pytest.raises(StartupError, match=f"{file} differs"):
        started.load_heads()
    file.unlink()
    with pytest.raises(StartupError, match=f"cannot read {file} .*put back"):
        started.load_heads()


def test_a_write_during_the_load_is_noticed(tiny, tmp_path, start, monkeypatch):
    file, other = save(tiny, tmp_path / "model"), save(tiny, tmp_path / "other", sign=-1)
    started, fill = start(file.parent), checkpoint.fill_from_checkpoint
    monkeypatch.setattr(checkpoint, "fill_from_checkpoint", lambda *given: (overwrite(file, other), fill(*given)))
    with pytest.raises(StartupError, match=f"{file} changed while it was being read"):
        started.load_heads()


def test_a_recovery_computes_no_checksum_of_a_file_that_nothing_touched(tiny, head, start, monkeypatch):
    started = start(tiny)
    monkeypatch.setattr(zlib, "crc32", lambda *_: pytest.fail("the file was read for its checksums"))
    assert torch.equal(started.load_heads()[0], head)


@ANY_LAYOUT
def test_a_running_engine_has_nothing_mapped_from_its_files(tiny, tiny_oracle, tmp_path, layout):
    file = save(tiny, tmp_path / "model", layout)
    engine = LocalEngine(file.parent)
    for name in LAYOUTS[layout]:
        with (file.parent / name).open("r+b") as opened:
            opened.write(bytes((file.parent / name).stat().st_size))
    engine.check_greedy(tiny_oracle, [ids(20)])


def test_a_server_whose_file_is_replaced_gives_the_same_outputs_after_two_kills(tiny, tmp_path):
    def complete():
        return server.complete(ids(20), temperature=0, max_tokens=20, ignore_eos=True)["choices"][0]["text"]

    folder = edited_copy(tiny, tmp_path / "model")
    with Server(folder) as server:
        expected = complete()
        pid_of(server, "standby")
        save(tiny, tmp_path / "other", sign=-1).replace(folder / SAFE)
        for _ in range(2):  # the first standby has the old weights already
            killed = hit(server, "engine")
            wait_until(lambda killed=killed: pid_of(server, "engine") != killed)
            assert complete() == expected
