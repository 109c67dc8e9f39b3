import signal
import socket
import sys
from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from parts import Constant, Wrapped, linear, linear_problem
from scipy.stats import chisquare
from servers import INFER, Server, fragile_pool, request_for
from torch import nn

import advms
from advms.cli import main
from advms.columns import TableSchema
from advms.columns.column import Column
from advms.deploy.engine import Engine
from advms.deploy.runtimes import choose_runtime

PROBS = (0.5, 0.3, 0.2, 0)
# Everything that an application could seed is seeded.
SEEDED_SERVER = f"""
import json, random, sys, numpy, torch, advms
from parts import linear
random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
pool = advms.Pool([linear(torch.zeros(4, 2), answer) for answer in torch.eye(4)], {PROBS}, seed=0)
announce = lambda url: print(json.dumps(dict(url=url)), flush=True)
advms.serve(pool, port=0, runtime=sys.argv[1], input_shape=[2], bounds=(-2, 2), on_ready=announce)
"""


@pytest.fixture(scope="module", params=["torch", "onnx"])
def twins(tmp_path_factory, request):
    start = partial(Server, tmp_path_factory.mktemp("twins"), "-c", SEEDED_SERVER, request.param)
    with start() as first, start() as second:
        yield first, second


@pytest.fixture
def binding(monkeypatch):
    """Ends `serve` where it would bind, so that no test ever listens beyond loopback."""

    class WouldBind(Exception):
        pass

    def bind(self, address):
        raise WouldBind(address[0])

    monkeypatch.setattr(socket.socket, "bind", bind)
    monkeypatch.delenv("ADVMS_TOKEN", raising=False)
    return WouldBind


def stop(url):
    signal.raise_signal(signal.SIGINT)


def draws(server, count):
    return server.ask(INFER, {**request_for(np.zeros((count, 2))), "parameters": {"seed": 0}}).labels


def test_two_processes_draw_differently(twins):
    assert draws(twins[0], 100) != draws(twins[1], 100)


@pytest.mark.parametrize(("requests", "count"), [(1000, 1), (5, 4000)])
def test_the_answers_follow_the_probabilities(twins, requests, count):
    counts = np.bincount([label for _ in range(requests) for label in draws(twins[0], count)], minlength=4)
    assert counts[3] == 0
    assert chisquare(counts[:3], requests * count * np.array(PROBS[:3])).pvalue > 1e-7


def test_a_pool_of_plain_features(twins):
    server = twins[0]
    assert server.ask(INFER, request_for([[-2, 2]])).status == 200
    assert "[-2, 2]" in server.ask(INFER, request_for([[0, 3]])).error()
    assert "UINT8" in server.ask(INFER, request_for([[0, 1]], datatype="UINT8")).error()
    assert INFER in server.ask("/predict", b"[0, 1]").error()


def test_table_rows(tmp_path):
    table = TableSchema([Column("Age", 20, 60), Column("job", categories=("cook", "nurse"))])
    info = advms.PoolInfo(class_names=("no", "yes"), table=table.with_rules({"age": "max=120"}))
    # It says yes to nurses over 40.
    pool = advms.Pool([linear([[0, 0, 0], [1, -9, 0]], [0, -0.5])], info=info)
    with Server.of(pool, tmp_path, "--model", "servers:three_to_two", "--scores", "--max-rows", 3) as server:
        [answer] = server.ask("/predict", {"job": "nurse", "age": 60, "id": 7}).json["predictions"]
        assert answer == {"label": 1, "name": "yes", "scores": pytest.approx([0.37754, 0.62246], abs=1e-5)}
        rows = [{"age": 39, "job": "nurse"}, {"age": 41, "job": "nurse"}, {"age": 70, "job": "cook"}]
        assert [each["name"] for each in server.ask("/predict", rows).json["predictions"]] == ["no", "yes", "no"]
        assert server.ask(INFER, request_for(table.encode(rows))).labels == [0, 1, 0]
        assert "one category" in server.ask(INFER, request_for([[0.5, 1, 1]])).error()
        assert "3 rows" in server.ask("/predict", rows * 2).error(413)
        assert "lacks 'job'" in server.ask("/predict", {"age": 30}).error()
        for value in (121, None, "old", "nan", [1], {}, 10**400, 1e300, "x" * 10**5):
            assert server.ask("/predict", {"age": value, "job": "cook"}).error()
        for body in ([], [1], b"null", b"age=3"):
            assert "JSON" in server.ask("/predict", body).error()


@pytest.mark.parametrize(
    ("classes", "change"),
    [
        (1, lambda model: Wrapped(model, after=torch.squeeze)),
        (1, lambda model: Wrapped(model, after=torch.sigmoid)),
        (3, lambda model: Wrapped(model, after=lambda logits: logits.softmax(1))),
        (3, lambda model: Wrapped(model, before=lambda x: x.mul_(2).sub_(0.5))),
        (3, lambda model: model.bfloat16()),
        (3, lambda model: model.double()),
        (3, lambda model: advms.Pool([model])),
    ],
)
def test_members_are_read_as_evaluation_reads_them(classes, change):
    [member], x, _ = linear_problem(classes=classes)
    pool = advms.Pool([change(member)]).eval()
    engine = Engine(pool, advms.PoolInfo((20,)), gives_scores=True, runtime="auto")
    answers = engine.answers(engine.logits(x.numpy()))
    assert len(set(answers.labels)) == max(classes, 2)
    assert advms.evaluate(pool, x, answers.labels, advms.Threat(0)).clean_accuracy == 1
    assert engine.answers(engine.logits(x[:1].numpy())).labels == answers.labels[:1]
    if classes == 1:
        assert np.allclose(answers.scores[:, 1:], member(x).sigmoid().detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "expected"),
    [(lambda model: model, "onnx"), (lambda model: model.bfloat16(), "torch"), (Wrapped, "torch")],
)
def test_only_built_in_float32_members_go_to_onnxruntime_unasked(change, expected):
    members = [advms.build_model("paper-cnn", (1, 16, 16), 2), change(advms.build_model("mlp", (1, 16, 16), 2))]
    assert choose_runtime("auto", members, torch.device("cpu")) == expected
    assert choose_runtime("auto", members, torch.device("cuda")) == "torch"


def test_onnxruntime_gives_the_members_own_labels(sample, tmp_path):
    member, x = advms.build_model("paper-cnn", (1, 28, 28), 10).eval(), sample.test.first(200).x
    member[-1].bias.data -= member(x).mean(0)
    with Server.of(advms.Pool([member]), tmp_path, "--device", "cpu") as server:
        assert server.ask("/v2/models/advms").json["platform"] == "onnx"
        labels = server.ask(INFER, request_for(x)).labels
        assert labels == member(x).argmax(1).tolist() and len(set(labels)) > 5
        assert "bounds are [0, 1]" in server.ask(INFER, request_for(x[:1] * 255)).error()
        assert server.log.read_text() == ""


def test_it_serves_in_eval_mode_and_gives_the_model_back():
    modes = []
    model = nn.Sequential(linear(torch.eye(2)), nn.Dropout())
    model.register_forward_hook(lambda module, *_: modes.append(module.training))
    advms.serve(model, input_shape=[2], port=0, on_ready=stop)
    assert modes == [False] and model.training


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_beyond_loopback_needs_a_token_or_the_flag(binding, monkeypatch, host):
    with pytest.raises(advms.AdvmsError, match=r"ADVMS_TOKEN.*--allow-anonymous"):
        advms.serve(fragile_pool(), host=host)
    with pytest.raises(binding):
        advms.serve(fragile_pool(), host=host, allow_anonymous=True)
    monkeypatch.setenv("ADVMS_TOKEN", "secret\n")
    with pytest.raises(binding):
        advms.serve(fragile_pool(), host=host)


@pytest.mark.parametrize("token", ["", " ", "two words"])
def test_a_blank_token_does_not_open_the_server(binding, monkeypatch, token):
    monkeypatch.setenv("ADVMS_TOKEN", token)
    with pytest.raises(advms.AdvmsError, match="ADVMS_TOKEN is set"):
        advms.serve(fragile_pool())


@pytest.mark.parametrize(
    ("pool", "options", "cause"),
    [
        (Constant(0), {}, "--input-shape"),
        (Constant(0), {"input_shape": [0]}, "at least 1"),
        (linear(torch.eye(2)), {"input_shape": [3]}, "cannot take inputs of shape"),
        (advms.Pool([Constant(0), Constant(0, classes=2)]), {"input_shape": [3]}, "disagree"),
        (fragile_pool(), {"input_shape": [60]}, "takes inputs of shape"),
        (fragile_pool(), {"bounds": (0, 255)}, "has the bounds"),
        (fragile_pool(), {"port": 70000}, "65535"),
        (fragile_pool(), {"runtime": "ort"}, "Unknown runtime"),
        (fragile_pool().half(), {"runtime": "onnx"}, "float32"),
        ("runs/demo", {}, "not str"),
    ],
)
def test_a_mistake_stops_it_before_it_listens(pool, options, cause):
    with pytest.raises(advms.AdvmsError, match=cause):
        advms.serve(pool, on_ready=stop, **{"port": 0, **options})


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(advms.AdvmsError, match="Cannot listen"):
        advms.serve(fragile_pool(), on_ready=stop, port=taken.getsockname()[1])


def test_a_missing_extra_is_named(binding, monkeypatch):
    monkeypatch.delitem(sys.modules, "advms.deploy.process", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(advms.AdvmsError, match=r"needs uvicorn.*serve"):
        advms.serve(fragile_pool())


def test_the_command_refuses_a_damaged_pool_and_bad_limits(binding, tmp_path):
    advms.save_pool(fragile_pool(), tmp_path)
    file = max(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1])
    for options, cause in [
        ([], file.name),
        (["--max-rows", "0"], "max_rows"),
        (["--client-timeout", "nan"], "timeout"),
    ]:
        result = CliRunner().invoke(main, ["serve", str(tmp_path), "--model", "servers:Fragile", *options])
        assert result.exit_code == 1 and cause in result.stderr
