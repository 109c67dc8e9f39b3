import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from parts import same_weights, small_cnn, write_idx
from PIL import Image

import advms
from advms.cli import main

OWN = ("--model", "parts:small_cnn")


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*words):
    return json.loads(run(*words, "--json").stdout)


@pytest.fixture(scope="module")
def data(sample, tmp_path_factory):
    return write_idx(tmp_path_factory.mktemp("data"), (sample.train.first(1500), sample.test.first(16)))


@pytest.fixture(scope="module")
def training(data):
    return ("train", "--data", data, "--eps", "0.1", "--members", 2, "--epochs", 3, "--learning-rate", 0.02, *OWN)


@pytest.fixture(scope="module")
def pool(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    assert report(*training, "--out", folder)["members"] == 2
    return folder


@pytest.fixture
def evaluation(pool, data):
    return "evaluate", pool, "--data", data, *OWN


def test_the_demo_and_the_commands_that_it_suggests(tmp_path):
    result = run("demo", "--out", tmp_path / "my pool")
    assert "Robust accuracy" in result.stdout and "left" in result.stderr
    suggested = [shlex.split(line)[1:] for line in result.stdout.splitlines() if line.startswith("  advms")]
    assert report(*suggested[0])["predictions"][2]["name"] == "Trouser"
    curve = report(*suggested[1], "--effort", "quick", "--limit", 32)["curve"]
    assert curve[1]["clean_accuracy"] > 0.6 and curve[1]["robust_accuracy"] > 0.4


def test_a_killed_command_resumes_to_the_same_weights(training, pool, tmp_path):
    words = list(map(str, (*training, "--out", tmp_path)))
    with subprocess.Popen([sys.executable, "-m", "advms", *words], cwd=__file__.rpartition("test_cli")[0]) as process:
        while process.poll() is None and not list(tmp_path.glob("checkpoint-0*")):
            time.sleep(0.01)
        process.kill()
    assert len(list(tmp_path.glob("member-*"))) < 2
    assert "Held-out" in run(*words).stdout
    assert same_weights(*(advms.load_pool(folder, model=small_cnn) for folder in (pool, tmp_path)))


def test_json_has_the_librarys_fields(evaluation, pool, sample):
    printed, test = report(*evaluation, "--limit", 8, "--effort", "quick"), sample.test.first(8)
    result = advms.evaluate(advms.load_pool(pool, model=small_cnn), test.x, test.y, advms.Threat(0.1), effort="quick")
    assert Path(printed.pop("report")).parent == pool / "reports"
    assert printed | {"seconds": 0} == json.loads(json.dumps(result.to_dict())) | {"seconds": 0}


def test_the_summary_explains_each_figure_beside_the_papers_attacks(evaluation):
    text = run(*evaluation, "--effort", "quick", "--paper", "--steps", 2).stdout
    for words in (
        "Clean accuracy",
        "Floor",
        "Switching earned",
        "10 tries",
        "Unlimited",
        "CW-PGD-2, EOT with 10 draws",
    ):
        assert words in text


def test_a_named_targeted_attack(evaluation):
    printed = report(
        *evaluation, "--attack", "pgd", "--steps", 3, "--knowledge", "draw", "--targeted", "--eps", "64/255"
    )
    assert printed["gradients"] == 3 * 16 and printed["floor"] is None
    assert 0 < printed["targeted_success_rate"] <= 1 - printed["robust_accuracy"]


def test_the_gate(evaluation):
    words = *evaluation, "--attack", "fgsm", "--json", "--min-robust-accuracy"
    reached = json.loads(run(*words, 0).stdout)["robust_accuracy"]
    run(*words, reached)
    failed = run(*words, reached + 0.01, status=3)
    assert "below the required" in failed.stderr and json.loads(failed.stdout)["robust_accuracy"] == reached


def test_saved_examples_can_be_classified(evaluation, pool, tmp_path):
    printed = report(*evaluation, "--effort", "quick", "--save", tmp_path / "proof", "--png")
    files = sorted((tmp_path / "proof/adversarial").iterdir())
    labels = np.load(tmp_path / "proof/evidence.npz")["labels"]
    members = advms.load_pool(pool, model=small_cnn).members
    answers = [[each.label for each in advms.predict(advms.Pool([member]), files)] for member in members]
    assert (np.array(answers) == labels).mean() == printed["robust_accuracy"]


def test_images_and_arrays_get_the_members_answer(pool, sample, tmp_path):
    loaded, test = advms.load_pool(pool, model=small_cnn), sample.test.first(4)
    loaded.probs = [0, 1]
    advms.save_pool(loaded, tmp_path / "pool")
    pixels, expected = test.stored.numpy(), loaded.members[1](test.x).argmax(1).tolist()
    Image.fromarray(pixels[0, 0]).convert("RGB").save(tmp_path / "a.PNG")
    arrays = {"b": pixels, "c": test.x.numpy()[:, 0], "d": pixels.transpose(0, 2, 3, 1), "e": pixels[3, 0]}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    printed = report("predict", tmp_path / "pool", *sorted(tmp_path.glob("?.*")), *OWN)
    assert [each["label"] for each in printed["predictions"]] == expected[:1] + expected * 3 + expected[3:]


def test_class_names_cannot_steer_the_terminal(tmp_path):
    info = advms.PoolInfo(class_names=("\x1b[2J\nfake",) * 10)
    advms.save_pool(advms.Pool([small_cnn()], info=info), tmp_path)
    np.save(tmp_path / "x", np.zeros((1, 1, 28, 28)))
    assert run("predict", tmp_path, tmp_path / "x.npy", *OWN).stdout.endswith(r"\x1b[2J\nfake" + "\n")


def test_mistakes_end_with_one_message(evaluation, training, pool, data, tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    np.save(tmp_path / "bright", np.full((28, 28), 255.0))
    for words, message in [
        ((*evaluation, "--eps", 8), "8/255"),
        ((*evaluation, "--norm", "l2"), "--eps"),
        ((*evaluation, "--steps", 5), "Name an attack"),
        ((*evaluation, "--min-robust-accuracy", 85), "from 0 to 1"),
        ((*evaluation, "--save", pool), "not empty"),
        (("evaluate", pool, "--data", data), "--model"),
        (("evaluate", tmp_path, "--data", data), "no pool at"),
        ((*training, "--out", pool, "--seed", 1), "another pool"),
        ((*training, "--out", tmp_path / "text.png"), "output folder"),
        (("predict", pool, tmp_path / "text.png", *OWN), "text.png as an image"),
        (("predict", pool, tmp_path / "bright.npy", *OWN), "bright.npy: The inputs range"),
    ]:
        result = run(*words, status=1)
        assert message in result.stderr and len(result.stderr.splitlines()) == 1 and not result.stdout


def test_an_evaluation_leaves_nothing_in_the_cache_and_does_not_need_it(evaluation, tmp_path, monkeypatch):
    expected = report(*evaluation, "--attack", "fgsm")["robust_accuracy"]
    assert not list((tmp_path / "cache/unfinished").iterdir())
    (tmp_path / "file").touch()
    monkeypatch.setenv("ADVMS_CACHE", str(tmp_path / "file"))
    result = run(*evaluation, "--attack", "fgsm", "--json")
    assert json.loads(result.stdout)["robust_accuracy"] == expected and "could not resume" in result.stderr
