import json
import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from parts import Constant, Wrapped, small_cnn
from torch import nn

import advms
from advms import AdvmsError, Pool, PoolInfo, Threat, export_onnx
from advms.cli import main
from advms.columns import TableSchema
from advms.columns.column import Column
from advms.deploy.export import checked_onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

SHAPE = (1, 28, 28)


def run(session, x, draw):
    return torch.from_numpy(session.run(["logits"], {"input": x.numpy(), "draw": np.asarray(draw, np.float32)})[0])


def metadata(session):
    return {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}


@pytest.fixture(scope="module")
def pool():
    torch.manual_seed(0)
    members = [advms.build_model("paper-cnn", SHAPE, 10), Constant(3, 10), small_cnn(), Constant(7, 10)]
    members[2](torch.rand(8, *SHAPE))
    info = PoolInfo(SHAPE, tuple("abcdefghié"), Threat(0.1))
    return Pool(members, [0.5, 0, 0.25, 0.25], info=info)


@pytest.fixture(scope="module")
def file(pool, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "pool.onnx"
    state = torch.get_rng_state()
    done = export_onnx(pool, path)
    assert (done.members, done.classes, done.content) == (3, 10, path.read_bytes())
    assert pool.members[2].training and torch.equal(state, torch.get_rng_state())
    pool.eval()
    return path


@pytest.fixture(scope="module")
def session(file):
    return runtime.InferenceSession(file)


@pytest.mark.parametrize("rows", [0, 1, 2, 7, 100])
def test_each_row_gets_the_member_that_its_draw_picks(pool, session, rows):
    x, draw = torch.rand(rows, *SHAPE), torch.rand(rows)
    draw[:5] = torch.tensor([0.5, 0, 0.75, 1 - 2**-24, 1])[:rows]
    drawn = torch.tensor([0, 2, 3])[(draw >= 0.5).long() + (draw >= 0.75)]
    expected = torch.stack([member(x) for member in pool.members])[drawn, torch.arange(rows)]
    found = run(session, x, draw)
    assert found.shape == (rows, 10) and torch.allclose(found, expected, atol=1e-5)


def test_a_row_runs_through_no_other_member(file, tmp_path):
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(file, options)
    run(session, torch.rand(5, *SHAPE), [0.1, 0.9, 0.2, 0.8, 0.99])
    events = [event.get("args", {}) for event in json.loads((tmp_path / session.end_profiling()).read_text())]
    batches = [event["input_type_shape"][0]["float"][0] for event in events if event.get("op_name") == "Conv"]
    assert batches == [2] * 4


@pytest.mark.parametrize(
    ("draw", "message"),
    [([0.1, 2], "must lie in"), ([-0.1, 0], "must lie in"), ([0, np.nan], "must lie in"), ([0.1], "one value per row")],
)
def test_a_bad_draw_fails_and_does_not_freeze_a_member(session, draw, message):
    with pytest.raises(Exception, match=message):
        run(session, torch.rand(2, *SHAPE), draw)


def test_the_file_stands_alone_and_describes_itself(file, session):
    onnx.checker.check_model(file, full_check=True)
    assert list(file.parent.iterdir()) == [file]
    assert [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        ("input", ["N", *SHAPE]),
        ("draw", ["N"]),
        ("logits", ["N", 10]),
    ]
    facts = metadata(session)
    assert (facts["class_names"], facts["probs"]) == (list("abcdefghié"), [0.5, 0.25, 0.25])
    assert (facts["preprocessing"]["mode"], facts["threat"]["eps"]) == ("L", 0.1)
    assert b".py" + b'", line' not in file.read_bytes() and b"RandomUniform" not in file.read_bytes()


def test_members_of_one_architecture_keep_their_own_weights(tmp_path):
    members, x = [advms.build_model("preact-resnet", (3, 8, 8), 2) for _ in range(2)], torch.rand(2, 3, 8, 8)
    for member in members:
        member(x)
    session = runtime.InferenceSession(export_onnx(Pool(members), tmp_path / "pool.onnx").content)
    expected = torch.stack([member.eval()(x)[row] for row, member in enumerate(members)])
    assert torch.allclose(run(session, x, [0.2, 0.7]), expected, atol=1e-5)


def test_table_rows_can_be_encoded_from_the_metadata_alone(tmp_path):
    table = TableSchema((Column("bytes", 1e3, 1e9), Column("kind", categories=("tcp", "udp")), Column("ttl", 64, 64)))
    rows = [{"bytes": 5e8, "kind": "udp", "ttl": 64}, {"bytes": 12, "kind": "tcp", "ttl": 65}]
    member = advms.build_model("mlp", (table.width,), 2)
    member(table.encode(rows))
    export_onnx(Pool([member], info=PoolInfo(table=table)), tmp_path / "pool.onnx")
    session = runtime.InferenceSession(tmp_path / "pool.onnx")

    def feature(value, way):
        return value == way["equals"] if "equals" in way else (value - way["subtract"]) / way["divide_by"]

    ways = metadata(session)["preprocessing"]["features"]
    x = torch.tensor([[feature(row[way["column"]], way) for way in ways] for row in rows])
    assert torch.equal(x, table.encode(rows)) and torch.allclose(run(session, x, [0, 0]), member.eval()(x), atol=1e-5)


def test_members_as_users_write_them(tmp_path):
    layer = nn.Linear(4, 1)
    members = [
        Wrapped(layer, before=lambda x: x.mul_(2).div_(2).view(len(x), -1), after=torch.squeeze),
        nn.Sequential(nn.Flatten(), layer, nn.Sigmoid()),
        nn.DataParallel(nn.Sequential(nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1)).half()),
    ]
    export_onnx(Pool(members), tmp_path / "pool.onnx", input_shape=(2, 2))
    x = torch.rand(3, 2, 2)
    found = run(runtime.InferenceSession(tmp_path / "pool.onnx"), x, [0.1, 0.5, 0.9]).softmax(1)
    assert torch.allclose(found[:2, 1], layer(x.flatten(1))[:2, 0].sigmoid(), atol=1e-5)
    assert torch.allclose(found[2], members[2].module(x.half())[2].float(), atol=2e-3)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda x: x + torch.randn_like(x), "Member 0 is random"),
        (lambda x: x if x.sum() > 0 else -x, "Member 0 cannot be written as ONNX"),
        (lambda x: x - x.mean(0), "member 0's outputs differ"),
        (lambda x: x + torch.compiler.is_exporting(), "member 0's outputs differ"),
    ],
    ids=["random", "branching", "mixing rows", "exported wrongly"],
)
def test_nothing_is_written_for_a_member_that_would_answer_differently(before, message, tmp_path):
    with pytest.raises(AdvmsError, match=message):
        export_onnx(Wrapped(nn.Linear(4, 3), before), tmp_path / "pool.onnx", input_shape=(4,))
    assert not list(tmp_path.iterdir())


def test_a_transformer_is_not_taken_for_a_random_member():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True)
    model, x = nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * 32, 100)).eval(), torch.rand(5, 8, 32)
    session = runtime.InferenceSession(checked_onnx(model, (8, 32)).content)
    assert torch.allclose(run(session, x, [0] * 5), model(x), atol=1e-4)


def test_mistakes_are_explained_before_any_work(pool, file, tmp_path):
    new, huge = tmp_path / "new.onnx", nn.Linear(2**15, 2**15, device="meta")
    for arguments, options, message in [
        ((pool, file), {}, "exists"),
        ((pool, tmp_path), {}, "is a folder"),
        ((pool, new), {"input_shape": (3, 32, 32)}, "takes inputs of shape"),
        ((nn.Linear(4, 2), new), {}, "does not record its input shape"),
        ((Pool([nn.Linear(4, 2), nn.Linear(4, 3)]), new), {"input_shape": (4,)}, "disagree"),
        ((huge, new), {"input_shape": (2**15,)}, "one ONNX file holds"),
    ]:
        with pytest.raises(AdvmsError, match=message):
            export_onnx(*arguments, **options)


def test_the_command_exports_an_own_architecture(tmp_path):
    model, x, out = small_cnn().eval(), torch.rand(2, *SHAPE), tmp_path / "pool.onnx"
    advms.save_pool(model, tmp_path / "pool")
    out.write_text("old")
    words = [tmp_path / "pool", "--out", out, "--model", "parts:small_cnn", "--input-shape", "1,28,28", "--overwrite"]
    result = CliRunner().invoke(main, ["export", *map(str, words), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["largest_difference"] < 1e-5
    assert torch.allclose(run(runtime.InferenceSession(out), x, [0, 0.5]), model(x), atol=1e-5)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.33), ("float16", 0.57)])
def test_compact_weights_stay_compact(kind, share):
    members = [advms.build_model("paper-cnn", SHAPE, 10) for _ in range(2)]
    pool, x = advms.compact(Pool(members).eval(), kind), torch.rand(4, *SHAPE)
    content = checked_onnx(pool).content
    assert len(content) < share * 2 * 4 * 312_202
    assert torch.allclose(run(runtime.InferenceSession(content), x, [0.9] * 4), pool.members[1](x), atol=1e-5)
