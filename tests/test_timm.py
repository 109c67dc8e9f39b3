import json

import pytest
import safetensors.torch
import torch
from parts import same_weights

import advms
from advms import AdvmsError, Data, Threat, import_pool

timm = pytest.importorskip("timm")

NAME, SHAPE = "test_resnet.r160_in1k", (3, 32, 32)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Stands in for the Hugging Face Hub: the weights that it serves, and what it was asked for."""
    weights, asked = timm.create_model(NAME).state_dict(), []

    def download(repo_id, filename, **options):
        asked.append(repo_id)
        if repo_id != f"timm/{NAME}":
            raise OSError("the hub cannot be reached")
        safetensors.torch.save_file(weights, tmp_path / filename)
        return tmp_path / filename

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return weights, asked


def test_a_member_starts_from_pretrained_weights_with_their_normalisation(hub):
    member, x = advms.build_model(f"timm:{NAME}", SHAPE, 1000).eval(), torch.rand(2, *SHAPE)
    plain = timm.create_model(NAME).eval()
    plain.load_state_dict(hub[0])
    settings = timm.data.resolve_model_data_config(plain)
    mean, std = (torch.tensor(settings[name]).view(3, 1, 1) for name in ("mean", "std"))
    assert torch.allclose(member(x), plain((x - mean) / std), atol=1e-6)


def test_a_trained_pool_loads_without_code_or_downloads(hub, sample, tmp_path):
    data, options = Data(sample.train.first(130)), {"epochs": 1, "steps": 1, "out": tmp_path / "pool"}
    pool = advms.train(data, Threat(0.01), 1, model=f"timm:{NAME}", learning_rate=1e-5, **options)
    name = "conv1.3.weight"
    assert 0 < (pool.members[0].model.state_dict()[name] - hub[0][name]).abs().max() < 1e-3
    hub[1].clear()
    loaded = advms.load_pool(tmp_path / "pool")
    assert same_weights(pool, loaded) and loaded(sample.test.x[:2]).shape == (2, 10) and not hub[1]


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "hf_hub:timm/resnet18", "local-dir:.", "../resnet18"])
def test_a_folder_cannot_point_timm_elsewhere(name, hub, tmp_path):
    advms.save_pool(advms.build_model("timm:test_resnet.untrained", SHAPE, 2), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["members"][0]["architecture"]["model"] = f"timm:{name}"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(AdvmsError, match="not in timm's registry"):
        advms.load_pool(tmp_path)
    assert not hub[1]


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_timms_own_checkpoints_are_imported(name, options, hub, tmp_path):
    plain, x = timm.create_model(name, num_classes=4, **options).eval(), torch.rand(2, *SHAPE)
    torch.save({"state_dict": plain.state_dict()}, tmp_path / "last.pth.tar")
    import_pool(tmp_path / "last.pth.tar", f"timm:{name}", input_shape=SHAPE, mean=0.25, std=2, out=tmp_path / "pool")
    assert torch.equal(advms.load_pool(tmp_path / "pool")(x), plain((x - 0.25) / 2)) and not hub[1]


def test_a_transformer_is_exported(tmp_path):
    pytest.importorskip("onnxscript")
    done = advms.export_onnx(advms.build_model("timm:test_vit.untrained", SHAPE, 4), tmp_path / "pool.onnx")
    assert (done.input_shape, done.classes) == (SHAPE, 4) and done.largest_difference < 1e-5


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("timm/resnet18.a1_in1k", SHAPE, "Similar names: resnet18"),
        ("resnet18.a1_in2k", SHAPE, r"Did you mean 'resnet18\.a1_in1k'"),
        ("resnet18", SHAPE, r"cannot be reached.*timm:resnet18\.untrained"),
        ("resnet200", SHAPE, "no pretrained weights"),
        ("test_resnet", (30,), "takes images"),
        ("test_vit.untrained", (1, 28, 28), "do not fill"),
    ],
)
def test_mistakes_are_explained(name, shape, message):
    with pytest.raises(AdvmsError, match=message):
        advms.build_model(f"timm:{name}", shape, 2)
