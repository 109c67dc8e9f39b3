import re
import shlex
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from parts import write_idx
from PIL import Image
from safetensors.torch import save_file

import advms
from advms import Data
from advms.cli import main
from advms.data import finding
from advms.evaluation.effort import EFFORTS, Effort
from advms.training.recipe import RECIPES, Budget

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples(page)), names)
    assert names.keys() & {"pool", "data", "result"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def commands(page):
    blocks = re.findall(r"```console\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    parts = (shlex.split(part) for block in blocks for part in re.split(r"\n|&&", block))
    return [words[1:] for words in parts if words and words[0].endswith("advms")]


def needs_more_than_a_moment(words):
    return re.search("^(demo|serve|sweep|export)|resnet18|cifar|min-accuracy", " ".join(words))


@pytest.fixture
def stand_ins(sample, finished_sweep, tmp_path, monkeypatch):
    """A folder with tiny forms of the files that the docs speak of, and recipes of one step."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(RECIPES, "default", Budget(1, 1, 1, steps=1))
    monkeypatch.setitem(EFFORTS, "default", Effort("default", 2, 3, 1, 0.1, 1, 1, 1, guesses=0, queries=25))
    few = Data(sample.train.first(40), sample.test.first(4))
    monkeypatch.setattr(finding, "fetch", lambda name: write_idx(tmp_path / name, (few.train, few.test)))
    photos = [f"photos/{number % 2}/{number}.png" for number in range(10)]
    for name in [*photos, "digit.png", "photo.jpg", "new/cat.JPG", "more-photos/dog.png"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 16), 50).save(name)
    np.save("batch.npy", few.test.x.numpy())
    rows = [f"{number},{80 + number % 3},{'bad' if number > 20 else 'good'}" for number in range(40)]
    for name in ("flows.csv", "today.csv"):
        Path(name).write_text("\n".join(["bytes,port,kind", *rows]))
    for name in "ab":
        save_file(advms.build_model("paper-cnn", (1, 28, 28), 10).state_dict(), f"{name}.safetensors")
    advms.train(few, advms.Threat(0.1), 1, model="mlp", out="runs/demo")
    shutil.copytree(finished_sweep[0], "runs/study")


@pytest.mark.filterwarnings("ignore::advms.AdvmsWarning")
def test_the_commands_run_or_if_they_are_long_are_understood(stand_ins):
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 20
    for words in found:
        if needs_more_than_a_moment(words):
            main.commands[words[0]].make_context(words[0], words[1:])
        else:
            outcome = CliRunner().invoke(main, words)
            assert outcome.exit_code == 0, (words, outcome.output)


@pytest.mark.parametrize("name", main.commands)
def test_every_option_has_help_that_gives_its_default(name):
    context = click.Context(main.commands[name], show_default=True)
    for option in main.commands[name].params:
        if isinstance(option, click.Option):
            assert option.help
            assert option.is_flag or option.required or "default:" in option.get_help_record(context)[1], option.name
