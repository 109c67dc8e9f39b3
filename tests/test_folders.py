"""Image folders as people keep them."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from test_cli import report, run

import advms
from advms import AdvmsError, AdvmsWarning, Pool, PoolInfo, Threat
from advms.data import decoding, disk
from advms.data.images import decode_image

COLOURS = {"blue": (40, 60, 200), "red": (200, 50, 40)}


def write_photos(folder, count=10, sizes=((12, 10),), classes=COLOURS, first=0):
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            rng = np.random.default_rng([number, *colour])
            pixels = colour + rng.integers(-30, 30, (*sizes[number % len(sizes)], 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:03}.png")
    return folder


def pixels_of(split, shape):
    return np.stack([decode_image(file, file, shape) for file in split.origins])


def test_a_held_out_split_is_stratified_and_seeded_and_does_not_depend_on_the_place(tmp_path):
    write_photos(write_photos(tmp_path / "a", 10), 30, classes={"red": COLOURS["red"]})
    data = advms.load_data(tmp_path / "a")
    assert (data.class_names, data.train.y.bincount().tolist(), data.test.y.bincount().tolist()) == (
        ("blue", "red"),
        [8, 24],
        [2, 6],
    )
    assert np.array_equal(data.test.stored[:], pixels_of(data.test, (3, 12, 10)))
    shutil.copytree(tmp_path / "a", tmp_path / "b/photos")
    assert torch.equal(advms.load_data(tmp_path / "b").test.x, data.test.x)
    assert advms.load_data(tmp_path / "a", split_seed=1).test.origins != data.test.origins
    assert len(advms.load_data(tmp_path / "a", test_share=0.5).test) == 20


def test_a_messy_folder_gives_the_pixels_of_a_clean_one(tmp_path):
    clean, messy = write_photos(tmp_path / "clean", 4), write_photos(tmp_path / "messy", 4)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = sorted((messy / "red").iterdir())
    Image.open(files[0]).rotate(90, expand=True).save(files[0], exif=sideways)
    Image.open(files[1]).convert("RGBA").save(files[1])
    Image.open(files[2]).save(files[2].with_suffix(".BMP")), files[2].unlink()
    (messy / "red/later").mkdir(), files[3].rename(messy / "red/later/003.PNG")
    shutil.copytree(messy / "red", messy / ".ipynb_checkpoints"), (messy / "docs").mkdir()
    for stray in (".DS_Store", "README.md", "red/._000.png", "red/Thumbs.db", "blue/notes.txt"):
        (messy / stray).write_text("stray")
    first, second = (advms.load_data(folder, test_share=0) for folder in (clean, messy))
    assert torch.equal(first.train.x, second.train.x) and first.class_names == second.class_names
    assert "'README.md', 'blue/notes.txt', 'docs'" in second.notes[1]


@pytest.mark.parametrize("names", [("train", "test"), ("Training", "val"), ("seg_train", "seg_test")])
def test_class_numbers_come_from_the_training_folder(tmp_path, names):
    write_photos(tmp_path / names[0], 3, classes={"2": (40,) * 3, "10": (99,) * 3, "1": (200,) * 3})
    write_photos(tmp_path / names[1], 2, classes={"10": (99,) * 3})
    data = advms.load_data(tmp_path)
    assert (data.class_names, len(data.train), data.test.y.tolist()) == (("1", "2", "10"), 9, [2, 2])
    pool = Pool([torch.nn.Flatten()], info=PoolInfo((1, 5, 5), data.class_names))
    for source in (tmp_path, tmp_path / names[1]):
        test = advms.load_test_split(source, pool)
        assert (test.x.shape, test.y.tolist()) == ((2, 1, 5, 5), [2, 2])
    write_photos(tmp_path / names[1], 1)
    with pytest.raises(AdvmsError, match="training split lacks: 'blue', 'red'"):
        advms.load_data(tmp_path)


def test_a_class_may_be_called_train_but_splits_are_not_classes(tmp_path):
    write_photos(tmp_path / "a", 2, classes={"train": (50,) * 3, "test tube": (90,) * 3})
    assert advms.load_data(tmp_path / "a").class_names == ("test tube", "train")
    write_photos(tmp_path / "b/2023", 2), write_photos(tmp_path / "b/2024", 2)
    with pytest.raises(AdvmsError, match="several data sets"):
        advms.load_data(tmp_path / "b")
    assert len(advms.load_data(tmp_path / "b/2023", test=tmp_path / "b/2024").test) == 4


@pytest.mark.parametrize(
    ("sizes", "size", "shape"),
    [([(90, 120), (96, 128), (200, 150)], None, (48, 64)), ([(70, 80)], None, (70, 80)), ([(9, 9)], "20x30", (20, 30))],
)
def test_the_size_is_chosen_or_given(tmp_path, sizes, size, shape):
    assert advms.load_data(write_photos(tmp_path / "a", 3, sizes), size=size).train.stored.shape[1:] == (3, *shape)


def test_one_colour_image_makes_the_set_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "SAMPLED_IMAGES", 1)
    files = sorted(write_photos(tmp_path / "a", 3).glob("*/*"))
    for file in files[:-1]:
        Image.open(file).convert("L").save(file)
    assert np.array_equal(
        advms.load_data(tmp_path / "a", test_share=0).train.stored[-1:][0], decode_image(files[-1], "")
    )
    files[-1].unlink()
    assert advms.load_data(tmp_path / "a").train.stored.shape[1] == 1


def test_every_bad_image_is_named(tmp_path):
    files = sorted(write_photos(tmp_path / "a", 3).glob("*/*"))
    files[1].write_bytes(files[1].read_bytes()[:100]), files[4].write_text("<html>")
    (tmp_path / "a/red/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(AdvmsError, match=r"blue.001\.png.*red.001\.png.*phone\.HEIC"):
        advms.load_data(tmp_path / "a")
    assert not list((tmp_path / "cache/decoded").glob("*-*"))


def test_images_are_decoded_once_and_again_after_a_change(tmp_path, monkeypatch):
    file = write_photos(tmp_path / "a", 3) / "blue/000.png"
    before = advms.load_data(tmp_path / "a", test_share=0).train
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "own_pixels", None)
        assert advms.load_data(tmp_path / "a", test_share=0).train.digest() == before.digest()
    Image.new("RGB", (10, 12), "white").save(file)
    assert advms.load_data(tmp_path / "a", test_share=0).train.x[0].min() == 1 > before.x[0].min()
    (cached,) = (tmp_path / "cache/decoded").glob("*-*")
    cached.write_bytes(cached.read_bytes()[:-100])
    monkeypatch.delattr("os.pread", raising=False)
    assert torch.equal(advms.load_data(tmp_path / "a", test_share=0).train.x[1:], before.x[1:])


def test_workers_and_a_closed_cache_give_the_same_pixels(tmp_path, monkeypatch):
    expected = advms.load_data(write_photos(tmp_path / "a", 20)).train.x
    monkeypatch.setattr(decoding, "_FEWEST_IMAGES_FOR_WORKERS", 1)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    monkeypatch.setenv("ADVMS_CACHE", str(tmp_path / "a/red/000.png"))
    with pytest.warns(AdvmsWarning, match="ADVMS_CACHE"):
        assert torch.equal(advms.load_data(tmp_path / "a").train.x, expected)


def test_rows_on_disk_reach_other_processes(tmp_path, monkeypatch):
    data = advms.load_data(write_photos(tmp_path / "a"))
    by_value = pickle.dumps(data)
    monkeypatch.setattr(disk, "_MOST_PICKLED_BYTES", 0)
    assert torch.equal(pickle.loads(pickle.dumps(data)).train.x, data.train.x)
    shutil.rmtree(tmp_path / "cache")
    assert pickle.loads(by_value).train.digest() == data.train.digest()


def test_the_first_rows_of_a_sorted_split_cover_its_classes(tmp_path):
    test = advms.load_data(write_photos(tmp_path / "a", 20), test_share=0.5).test.first(6)
    assert test.y.tolist() == [0, 0, 0, 1, 1, 1] and np.array_equal(test.stored[:], pixels_of(test, (3, 12, 10)))


def test_trained_photos_stay_out_of_the_test_split_as_the_folder_grows(tmp_path):
    data = advms.load_data(write_photos(tmp_path / "a", 20), split_seed=3)
    trained = set(map(str, (tmp_path / "a").glob("*/*"))) - set(data.test.origins)
    pool = advms.train(data, Threat(0.05), 1, epochs=8, steps=1)
    tested = set(advms.load_test_split(write_photos(tmp_path / "a", 40, first=20), pool).origins)
    assert tested > set(data.test.origins) and not tested & trained
    assert len(advms.load_test_split(write_photos(tmp_path / "new", 5, first=100), pool)) == 10
    assert set(advms.load_test_split(tmp_path / "a", pool, test_share=0.2).origins) == tested
    with pytest.raises(AdvmsError, match="held out 20%"):
        advms.load_test_split(tmp_path / "a", pool, test_share=0.5)


def test_testing_on_the_training_rows_is_pointed_out(tmp_path):
    pool = advms.train(advms.load_data(write_photos(tmp_path / "a"), test_share=0), Threat(0), 1, epochs=9)
    with pytest.warns(AdvmsWarning, match="trained on"):
        advms.load_test_split(tmp_path / "a", pool)


def test_rows_on_disk_train_the_same_weights_as_in_memory(tmp_path):
    data = advms.load_data(write_photos(tmp_path / "a", 20, [(16, 16)]))
    pools = [
        advms.train(each, Threat(0.02), 1, epochs=3, steps=1, model="mlp")
        for each in (data, (data.train.x, data.train.y))
    ]
    assert all(map(torch.equal, *(pool.parameters() for pool in pools)))


def test_a_sweep_takes_a_folder(tmp_path):
    study = {
        "training_radii": [0.02],
        "members": [1],
        "attack_radii": [0.02],
        "attacks": ["fgsm"],
        "training": {"epochs": 9},
    }
    (record,) = advms.sweep(
        study | {"data": {"source": write_photos(tmp_path / "a"), "size": 6}}, tmp_path / "out"
    ).records
    assert (record.inputs, record.robust_accuracy) == (4, 1)


def test_the_commands_agree_on_raw_photos(tmp_path):
    photos, pool = write_photos(tmp_path / "photos", 20, [(30, 40), (50, 20), (41, 41)]), tmp_path / "pool"
    printed = run(
        "train", "--data", photos, "--size", 8, "--eps", "8/255", "--members", 1, "--epochs", 9, "--out", pool
    )
    assert "8 of the 40 rows are held out" in printed.stderr
    assert json.loads((pool / "config.json").read_text())["training"]["holdout"]["share"] == 0.2
    audited = report("evaluate", pool, "--data", photos, "--effort", "quick")
    assert (audited["inputs"], audited["clean_accuracy"]) == (8, 1)
    assert report("evaluate", pool, "--data", photos, "--attack", "fgsm", "--test-share", 1)["inputs"] == 40
    assert [each["name"] for each in report("predict", pool, photos)["predictions"]] == ["blue"] * 20 + ["red"] * 20
    assert "is for tables" in run("evaluate", pool, "--data", photos, "--label", "y", status=1).stderr
