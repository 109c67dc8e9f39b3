"""Arrays, npz files and PyTorch data sets."""

import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from test_cli import report, run
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import advms
from advms import AdvmsError, Threat
from advms.data import arrays
from advms.data.disk import DiskRows

Y = np.arange(40) % 2
PIXELS = (np.random.default_rng(0).integers(0, 100, (40, 3, 8, 9)) + 150 * Y[:, None, None, None]).astype(np.uint8)
LAST, X = PIXELS.transpose(0, 2, 3, 1), torch.from_numpy(PIXELS) / 255


class Photos(Dataset):
    classes = ("dark", "light")

    def __init__(self, item=lambda row: (Image.fromarray(LAST[row]), int(Y[row]))):
        self.item = item

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return self.item(row)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, torch.from_numpy(Y), strict=True)


FORMS = {
    "tensors": lambda: (X, torch.from_numpy(Y)),
    "channels last": lambda: (LAST, Y[:, None]),
    "floats, channels last": lambda: (LAST / 255, Y.tolist()),
    "floats up to 255": lambda: (LAST.astype(np.float32), np.eye(2)[Y]),
    "int64": lambda: (PIXELS.astype(np.int64), 2 * Y - 1),
    "text labels": lambda: (PIXELS, np.array(["a", "b"])[Y]),
    "TensorDataset": lambda: TensorDataset(X, torch.from_numpy(Y)),
    "Pillow images": Photos,
    "dicts": lambda: Photos(lambda row: {"image": LAST[row], "label": Y[row]}),
    "a stream": Stream,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_data_does_not_matter(form):
    train = advms.load_data(FORMS[form](), test_share=0).train
    assert torch.allclose(train.x, X) and train.y.tolist() == Y.tolist()


def test_held_out_rows_do_not_depend_on_their_order():
    first, second = advms.load_data((PIXELS, Y)), advms.load_data((PIXELS[::-1], Y[::-1]))
    assert first.test.y.bincount().tolist() == [4, 4] and torch.equal(first.test.x, second.test.x.flip(0))


def test_flags_in_bytes_are_not_pixels():
    flags = (PIXELS[:, 0, 0] > 160).astype(np.uint8)
    assert np.array_equal(advms.load_data((flags, Y), test_share=0).train.x, flags)


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels", "val_images", "val_labels"),
        ("X_train", "y_train", "X_val", "y_val"),
    ],
)
@pytest.mark.parametrize("grey", [False, True])
def test_npz_and_npy_files(tmp_path, names, grey):
    x = LAST[..., 0] if grey else LAST
    contents = dict(zip(names, [x[:30], Y[:30, None], x[30:], Y[30:, None], x[:2], Y[:2, None]], strict=False))
    np.savez_compressed(tmp_path / "set.npz", **contents)
    zipfile.ZipFile(tmp_path / "set.npz").extractall(tmp_path / "set")
    for source in ("set.npz", "set"):
        data = advms.load_data(tmp_path / source)
        assert torch.equal(torch.cat([data.train.x, data.test.x]), X[:, :1] if grey else X) and len(data.test) == 10
    assert isinstance(data.train.stored, DiskRows)


def test_a_memory_map_stays_on_disk(tmp_path):
    np.save(tmp_path / "x", LAST)
    data = advms.load_data((np.load(tmp_path / "x.npy", mmap_mode="r"), Y))
    assert isinstance(data.train.stored, DiskRows) and torch.equal(data.test.x, advms.load_data((LAST, Y)).test.x)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": PIXELS, "b": Y}, "holds 'a', 'b'. Expected x_train"),
        ({"x": PIXELS, "y": np.ones((40, 14))}, "multi-label"),
        ({"x": PIXELS, "y": Y[:30]}, "40 inputs but 30 labels"),
        ({"x": PIXELS, "y": Y / 2}, "row 1 is 0.5"),
        ({"x": np.array([{}] * 40), "y": Y}, "Cannot read x in"),
        ({"x_train": PIXELS, "y_train": Y, "x_test": PIXELS[:, :1], "y_test": Y}, "test inputs have shape"),
    ],
)
def test_a_bad_npz_file_is_explained(tmp_path, contents, message):
    np.savez(tmp_path / "set.npz", **contents)
    with pytest.raises(AdvmsError, match=message):
        advms.load_data(tmp_path / "set.npz")


def test_an_npz_file_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_LARGEST_BYTES", 1000)
    np.savez_compressed(tmp_path / "set.npz", x=np.zeros((40, 100)), y=Y)
    with pytest.raises(AdvmsError, match="more than the limit"):
        advms.load_data(tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Photos(lambda row: (X[row, :, : 8 - (row == 5)], 0)), "Item 5 of the Dataset is float32 of shape"),
        (Photos(lambda row: X[row]), "not a pair"),
        (DataLoader(Photos()), "its .dataset"),
        (PIXELS, "a pair"),
    ],
)
def test_a_bad_dataset_is_explained(source, message):
    with pytest.raises(AdvmsError, match=message):
        advms.load_data(source)


def test_random_transforms_are_drawn_once_and_leave_the_global_generator():
    noisy, state = Photos(lambda row: (torch.rand(4), Y[row])), torch.get_rng_state()
    assert advms.load_data(noisy).train.digest() == advms.load_data(noisy).train.digest()
    assert torch.equal(torch.get_rng_state(), state)


def test_train_takes_datasets_and_arrays_as_they_are():
    sources = (X, Y), (LAST, Y), Subset(Photos(), range(40))
    pools = [advms.train(source, Threat(0.05), 1, epochs=4, steps=1) for source in sources]
    assert all(all(map(torch.equal, pools[0].parameters(), pool.parameters())) for pool in pools)
    assert pools[2].info.class_names == ("dark", "light")
    with pytest.raises(AdvmsError, match="8/255"):
        advms.train((LAST, Y), Threat(8, bounds=(0, 255)))


@pytest.mark.parametrize("source", ["set.npz", "test_arrays:Photos"])
def test_the_commands_take_arrays_and_datasets(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    np.savez("set.npz", x=LAST.astype(np.float32), y=Y)
    run("train", "--data", source, "--eps", 0.05, "--members", 1, "--epochs", 9, "--out", "pool")
    audited = report("evaluate", "pool", "--data", source, "--effort", "quick")
    assert (audited["inputs"], audited["robust_accuracy"]) == (8, 1)
    assert [each["label"] for each in report("predict", "pool", "set.npz")["predictions"]] == Y.tolist()


def test_features_outside_the_unit_range_need_their_bounds(tmp_path):
    np.savez(tmp_path / "set.npz", x=PIXELS[:, 0, 0] - 125.0, y=Y)
    words = "train", "--data", tmp_path / "set.npz", "--eps", 0.5, "--members", 1, "--out", tmp_path / "pool"
    assert "--bounds" in run(*words, status=1).stderr
    run(*words, "--bounds", "none")
    assert report("evaluate", tmp_path / "pool", "--data", tmp_path / "set.npz")["robust_accuracy"] == 1
