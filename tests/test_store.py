import hashlib
import json
import os

import pytest
import safetensors.torch
import torch
from parts import same_weights, small_cnn
from torch import nn

import advms
from advms import AdvmsError, Pool, PoolInfo, Threat
from advms.store.folder import locked


def paper_pool(**options):
    return Pool([advms.build_model("paper-cnn", (1, 16, 16), 3) for _ in range(2)], **options)


@pytest.fixture
def folder(tmp_path):
    advms.save_pool(paper_pool(), tmp_path / "pool")
    return tmp_path / "pool"


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_pool_comes_back_whole(tmp_path):
    pool = paper_pool(probs=[0.25, 0.75], info=PoolInfo((1, 16, 16), ("a", "é", "猫"), Threat("8/255", "l2")))
    advms.save_pool(pool, tmp_path)
    state = torch.get_rng_state()
    loaded = advms.load_pool(tmp_path)
    assert same_weights(pool, loaded) and (loaded.probs, loaded.info) == (pool.probs, pool.info)
    assert not any(part.training for part in loaded.modules())
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(*(advms.load_pool(tmp_path, seed=1).draw(64) for _ in range(2)))


def test_a_seeded_pool_is_not_seeded_once_saved(tmp_path):
    advms.save_pool(paper_pool(seed=0), tmp_path)
    assert not torch.equal(*(advms.load_pool(tmp_path).draw(128) for _ in range(2)))


def test_files_are_repeatable_and_follow_the_umask(folder, tmp_path):
    advms.save_pool(advms.load_pool(folder).to(memory_format=torch.channels_last), tmp_path / "again")
    (tmp_path / "plain").touch()
    for file in folder.glob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "again" / file.name).read_bytes()
        assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_an_own_architecture_needs_its_function(tmp_path):
    pool = Pool([small_cnn(), small_cnn().half()])
    advms.save_pool(pool, tmp_path)
    with pytest.raises(AdvmsError, match="Pass model="):
        advms.load_pool(tmp_path)
    with pytest.raises(AdvmsError, match="do not fit the model"):
        advms.load_pool(tmp_path, model=lambda: nn.Linear(2, 2))
    for model in (small_cnn, "parts:small_cnn"):
        loaded = advms.load_pool(tmp_path, model=model)
        assert same_weights(pool, loaded) and loaded.members[1][0].weight.dtype == torch.float16


def test_a_model_function_that_returns_one_module_twice_is_refused(tmp_path):
    advms.save_pool(Pool([small_cnn(), small_cnn()]), tmp_path)
    only = small_cnn()
    with pytest.raises(AdvmsError, match="fresh module"):
        advms.load_pool(tmp_path, model=lambda: only)


def test_nothing_is_overwritten_unless_asked(folder):
    before, other = advms.load_pool(folder), paper_pool()
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(AdvmsError, match="already holds"):
        advms.save_pool(other, folder)
    assert same_weights(before, advms.load_pool(folder))
    advms.save_pool(other, folder, overwrite=True)
    assert same_weights(other, advms.load_pool(folder))
    assert len(list(folder.glob("*.safetensors"))) == 2 and (folder / "notes.txt").exists()


@pytest.mark.parametrize("good_writes", [0, 1, 2])
def test_a_full_disk_leaves_the_former_pool_whole(folder, good_writes, monkeypatch):
    before, writes = advms.load_pool(folder), iter(range(good_writes))

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(AdvmsError, match="No space left"):
        advms.save_pool(paper_pool(), folder, overwrite=True)
    assert same_weights(before, advms.load_pool(folder)) and not list(folder.glob(".*.draft"))


def test_two_writers_cannot_share_a_folder(folder):
    with locked(folder), pytest.raises(AdvmsError, match="Another run"):
        advms.save_pool(paper_pool(), folder, overwrite=True)


@pytest.mark.parametrize("damage", ["truncated", "swapped", "missing", "NaN", "infinite"])
def test_a_bad_weight_file_is_named(folder, damage):
    first, second = sorted(folder.glob("*.safetensors"))
    if damage == "missing":
        second.unlink()
    elif damage in ("NaN", "infinite"):
        weights = safetensors.torch.load(second.read_bytes())
        weights["0.bias"][0] = torch.nan if damage == "NaN" else torch.inf
        second.write_bytes(safetensors.torch.save(weights))
        edit_config(folder, lambda c: c["members"][1].update(sha256=hashlib.sha256(second.read_bytes()).hexdigest()))
    else:
        second.write_bytes(first.read_bytes() if damage == "swapped" else second.read_bytes()[:-9])
    with pytest.raises(AdvmsError, match=second.name):
        advms.load_pool(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=99), "Upgrade advms"),
        (lambda c: c.pop("format"), "another program"),
        (lambda c: c.pop("members"), "lacks 'members'"),
        (lambda c: c["members"][0].update(file="../outside.safetensors"), "inside the folder"),
        (lambda c: c["members"][0]["architecture"].update(model="parts:small_cnn"), "Unknown model 'parts:small_cnn'"),
        (lambda c: c["members"][0]["architecture"].update(classes="3"), "Cannot build the architecture"),
    ],
)
def test_a_bad_config_is_explained_and_never_names_code(folder, change, message):
    edit_config(folder, change)
    with pytest.raises(AdvmsError, match=message):
        advms.load_pool(folder)


def test_edited_wrapped_and_mixed_members_come_back_as_they_were(tmp_path):
    def edited():
        model = advms.build_model("paper-cnn", (1, 28, 28), 10)
        model[1] = nn.Tanh()
        return model

    pool, x = Pool([edited(), nn.DataParallel(small_cnn())]).eval(), torch.rand(2, 1, 28, 28)
    advms.save_pool(pool, tmp_path)
    loaded = advms.load_pool(tmp_path, model=[edited, small_cnn])
    assert all(torch.equal(a(x), b(x)) for a, b in zip(pool.members, loaded.members, strict=True))
