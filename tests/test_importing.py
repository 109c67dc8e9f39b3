import argparse
import json
import os
import pathlib
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from parts import same_weights, small_cnn
from torch import nn

import advms
from advms import AdvmsError, Threat, import_pool
from advms.cli import main


@pytest.fixture
def saved(tmp_path):
    def save(content, name="net.pt", **options):
        content = content.state_dict() if isinstance(content, nn.Module) else content
        write = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        write(content, tmp_path / name, **options)
        return tmp_path / name

    return save


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def optimiser_state():
    layer = nn.Linear(100, 100)
    optimiser = torch.optim.Adam(layer.parameters())
    layer(torch.ones(100)).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


LAYOUTS = {
    "plain": lambda w: w,
    "compiled and parallel": lambda w: prefixed("module._orig_mod.", w),
    "a compiled layer": lambda w: {name.replace("0.", "0._orig_mod."): t for name, t in w.items()},
    "nested": lambda w: {"epoch": 3, "state_dict": prefixed("module.", w), "optimizer": optimiser_state()},
    "nested under any name": lambda w: {"run": {"classifier": w}, "best": {"loss": torch.ones(())}, "step": 1},
    "Lightning": lambda w: {"state_dict": prefixed("model.", w), "hyper_parameters": {"root": pathlib.Path("data")}},
    "with arguments": lambda w: {"model": w, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)},
    "with arrays": lambda w: {"net": w, "losses": np.arange(3.0), "random": np.random.get_state()},
    "saved twice": lambda w: {"state_dict": w, "best": dict(w)},
    "from before BatchNorm counted": lambda w: {name: t for name, t in w.items() if "tracked" not in name},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_load_strictly_as_people_save_them(layout, saved):
    source = small_cnn()
    path = saved(LAYOUTS[layout](source.state_dict()))
    assert same_weights(source, advms.load_checkpoint(small_cnn(), path))
    with pytest.raises(AdvmsError, match=r"net\.pt do not fit.*Left over: \S*6\.weight, \S*6\.bias"):
        advms.load_checkpoint(small_cnn()[:-1], path)
    with pytest.raises(AdvmsError, match=r"Missing: 7\.weight"):
        advms.load_checkpoint(small_cnn().append(nn.Linear(10, 2)), path)


def test_the_format_from_before_zip_files_loads_where_torch_reads_it_safely(saved):
    path = saved(source := small_cnn(), _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(AdvmsError, match=r"before PyTorch 1\.6"):
            advms.load_checkpoint(small_cnn(), path)
    else:
        assert same_weights(source, advms.load_checkpoint(small_cnn(), path))


def test_two_sets_of_weights_need_a_choice(saved):
    last, average = small_cnn(), small_cnn()
    path = saved({"state_dict": last.state_dict(), "ema": prefixed("module.", average.state_dict())})
    with pytest.raises(AdvmsError, match="several sets of weights: state_dict, ema"):
        import_pool(path, small_cnn)
    assert same_weights(average, import_pool(path, small_cnn, key="ema").members[0])
    with pytest.raises(AdvmsError, match="Did you mean 'ema'"):
        import_pool(path, small_cnn, key="emma")


def test_a_normaliser_beside_the_weights_is_never_dropped(saved):
    weights = prefixed("module.model.", small_cnn().state_dict()) | {"module.normalizer.mean": torch.ones(1)}
    with pytest.raises(AdvmsError, match="do not fit"):
        import_pool(saved(weights), small_cnn)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("call", [os.mkdir, os.makedirs, pathlib.Path.mkdir, np.save])
def test_checkpoints_run_no_code(call, zipped, saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return call, (tmp_path / "ran", 0)

    with pytest.raises(AdvmsError, match=r"net\.pt"):
        import_pool(saved({"state_dict": Marker()}, _use_new_zipfile_serialization=zipped), small_cnn)
    assert not list(tmp_path.glob("ran*"))


def test_bad_files_are_named(saved, tmp_path):
    torch.save(small_cnn(), tmp_path / "whole.pt")
    (tmp_path / "text.pt").write_text("hi")
    cut, weights = saved(small_cnn(), "cut.pt"), small_cnn().state_dict()
    cut.write_bytes(cut.read_bytes()[:-99])
    weights["0.bias"][0] = torch.nan
    for path, message in [
        (tmp_path / "whole.pt", r"whole\.pt holds a whole pickled model"),
        (tmp_path / "absent.pt", r"Cannot read the weights in .*absent\.pt"),
        (tmp_path / "text.pt", r"text\.pt: it is damaged"),
        (cut, r"Cannot read the weights in .*cut\.pt"),
        (saved(weights, "nan.safetensors"), r"nan\.safetensors holds NaN"),
        (saved({"epoch": 3}), "holds no state dict"),
    ]:
        with pytest.raises(AdvmsError, match=message):
            import_pool([saved(small_cnn(), "good.pt"), path], small_cnn, out=tmp_path / "pool")
    assert not (tmp_path / "pool").exists()


@pytest.mark.parametrize(
    ("name", "shape", "classes"), [("paper-cnn", (1, 28, 28), 10), ("paper-cnn", (3, 32, 32), 3), ("mlp", (7,), 1)]
)
def test_the_weights_tell_the_input_shape_and_the_classes(name, shape, classes, saved, tmp_path):
    source = advms.build_model(name, shape, classes)
    path, state = saved({"model": prefixed("module.", source.state_dict())}), torch.get_rng_state()
    import_pool(path, name, out=tmp_path / "pool")
    pool = advms.load_pool(tmp_path / "pool")
    assert pool.info.input_shape == shape and same_weights(source, pool.members[0])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": ["mlp"] * 3}, "3 models for 2 members"),
        ({"model": "auto"}, "Name the checkpoints' architecture"),
        ({"model": "nlp"}, "Did you mean 'mlp'"),
        ({"model": "preact-resnet"}, "does not tell the size"),
        ({"model": "paper-cnn", "input_shape": (1, 28, 28)}, r"a\.pt do not fit"),
        ({"input_shape": (5,)}, r"size mismatch.*\[4\]"),
        ({"class_names": ["cat", "dog"]}, r"class_names has 2, .*a\.pt has 3"),
        ({"class_names": ["cat", "dog", "cat"]}, "different names"),
        ({"mean": 0.5}, "together"),
        ({"mean": 0.5, "std": 0}, "std above 0"),
        ({"mean": [0, 0, 0], "std": [1, 1, 1]}, "cannot take inputs"),
        ({"probs": [1]}, "probs must be 2 numbers"),
        ({"checkpoints": []}, "at least one"),
    ],
)
def test_mistakes_are_explained(options, message, saved):
    paths = [saved(advms.build_model("mlp", (4,), 3), name) for name in ("a.pt", "b.pt")]
    with pytest.raises(AdvmsError, match=message):
        import_pool(**{"checkpoints": paths, "model": "mlp"} | options)


@pytest.mark.parametrize("model", ["paper-cnn", small_cnn])
def test_normalisation_goes_inside_the_members_and_is_kept(model, saved, tmp_path):
    source, x = advms.build_model(model, (1, 28, 28), 10).eval(), torch.rand(4, 1, 28, 28)
    import_pool(saved(source), model, mean=0.13, std=[0.3], out=tmp_path / "pool")
    assert torch.equal(advms.load_pool(tmp_path / "pool", model=model)(x), source((x - 0.13) / 0.3))


def test_one_model_twice_is_no_pool(saved):
    model = small_cnn()
    with pytest.raises(AdvmsError, match="the same weights"):
        import_pool([saved(model, "best.pt"), saved(model, "last.safetensors")], small_cnn)


def test_the_command_imports_different_architectures(saved, tmp_path):
    sources = [advms.build_model(name, (1, 28, 28), 10).eval() for name in ("mlp", "paper-cnn")] + [small_cnn().eval()]
    paths = [saved(source, name) for source, name in zip(sources, ("a.pth", "b.safetensors", "c.ckpt"), strict=True)]
    words = ["import", *map(str, paths), "--out", str(tmp_path / "pool")]
    words += ["--model", "mlp", "--model", "paper-cnn", "--model", "parts:small_cnn"]
    words += ["--class-names", ", ".join("abcdefghij"), "--eps", "8/255", "--probs", "0.5,0.25,0.25"]
    assert json.loads(CliRunner().invoke(main, [*words, "--json"]).stdout)["input_shape"] == [1, 28, 28]
    pool, x = advms.load_pool(tmp_path / "pool", model=small_cnn), torch.rand(2, 1, 28, 28)
    assert all(torch.equal(member(x), source(x)) for member, source in zip(pool.members, sources, strict=True))
    assert (pool.info.class_names, pool.info.threat) == (tuple("abcdefghij"), Threat("8/255"))
    assert pool.probs == (0.5, 0.25, 0.25)
    assert "already holds" in CliRunner().invoke(main, words).stderr
    again = CliRunner().invoke(main, [*words, "--overwrite", "--mean", "0.13", "--std", "0.3"])
    assert "normalised with --mean 0.13 --std 0.3." in again.stdout and "advms evaluate" in again.stdout
