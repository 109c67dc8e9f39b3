import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import tarfile
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from parts import write_idx
from PIL import Image

import advms
from advms import AdvmsError
from advms.data import downloads
from advms.data.images import decode_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)


@pytest.fixture
def splits(sample):
    return sample.train.first(40), sample.test.first(20)


def test_the_sample_is_fashion_mnist(sample):
    assert (sample.train.x.shape, sample.test.x.shape) == ((6000, 1, 28, 28), (1000, 1, 28, 28))
    assert (sample.train.x.min(), sample.train.x.max(), sample.train.y.dtype) == (0, 1, torch.int64)
    assert sample.class_names[sample.train.y[0]] == "Ankle boot"


@pytest.mark.parametrize(("inside", "packed"), [(".", True), ("MNIST/raw", False)])
def test_idx_files(splits, tmp_path, inside, packed):
    write_idx(tmp_path / inside, splits, packed)
    data = advms.load_data(tmp_path)
    assert torch.equal(data.train.x, splits[0].x) and torch.equal(data.test.y, splits[1].y)


def test_two_data_sets_in_one_folder_are_not_guessed_between(splits, tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        write_idx(tmp_path / name / "raw", splits)
    with pytest.raises(AdvmsError, match="several data sets"):
        advms.load_data(tmp_path)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda content: b"<html>" * 9, lambda content: b""])
def test_a_damaged_idx_file_is_named(splits, tmp_path, packed, damage):
    (file,) = write_idx(tmp_path, splits, packed).glob("train-images*")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(AdvmsError, match=file.name):
        advms.load_data(tmp_path).train.first(1)


def write_cifar(folder):
    folder.mkdir()
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        batch = {b"data": PIXELS[number].reshape(1, -1), b"labels": [number % 3]}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["plane", "car", "bird"]}))
    return folder


def test_cifar_batches_in_a_folder_and_in_an_archive(tmp_path):
    folder = write_cifar(tmp_path / "cifar-10-batches-py")
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in (folder, tmp_path, tmp_path / "cifar-10-python.tar.gz"):
        data = advms.load_data(path)
        assert np.array_equal(data.train.stored, PIXELS[:5]) and data.test.y.tolist() == [2]
        assert data.class_names == ("plane", "car", "bird")


def test_a_cifar_batch_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path / "cifar") / "test_batch").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(AdvmsError, match=r"test_batch.*asks to run"):
        advms.load_data(tmp_path)
    assert not (tmp_path / "ran").exists()


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def write_parquet(path, labels, names, column="img", images=None):
    images = images or [encoded(Image.fromarray(pixels.transpose(1, 2, 0))) for pixels in PIXELS[: len(labels)]]
    table = pyarrow.table({column: [{"bytes": image, "path": None} for image in images], "label": labels})
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)


def test_parquet_shards_are_joined_and_numbered_as_in_training(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", [0, 1], ["ant", "bee", "cat"])
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", [2], ["ant", "bee", "cat"])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [0, 1], ["cat", "ant"], column="image")
    data = advms.load_data(tmp_path)
    assert np.array_equal(data.train.stored, PIXELS[[0, 1, 0]])
    assert (data.class_names, data.test.y.tolist()) == (("ant", "bee", "cat"), [2, 0])
    assert data.test_split_for(["cat", "bee", "ant"]).y.tolist() == [0, 2]
    with pytest.raises(AdvmsError, match="not trained on"):
        data.test_split_for(["dog", "bee", "ant"])


@pytest.mark.parametrize(
    ("labels", "second", "message"),
    [
        ([0, None], None, "Row 1 of"),
        ([0, 1], b"junk", "row 1 of"),
    ],
)
def test_a_bad_parquet_row_is_named(tmp_path, labels, second, message):
    first = encoded(Image.new("L", (4, 4)))
    write_parquet(tmp_path / "train-0.parquet", labels, ["a", "b"], images=[first, second or first])
    with pytest.raises(AdvmsError, match=message):
        advms.load_data(tmp_path).train.first(1)


def test_images_as_people_save_them_give_the_same_pixels():
    grey = Image.fromarray(PIXELS[0, 0])
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for content in [
        *(encoded(grey.convert(mode)) for mode in ("L", "RGB", "RGBA", "LA", "P")),
        encoded(grey, "BMP"),
        encoded(Image.fromarray(PIXELS[0, 0].astype(np.uint16) * 257)),
        encoded(grey.rotate(90), exif=sideways),
    ]:
        assert np.array_equal(decode_image(content, "it", (1, 32, 32)), PIXELS[0, :1])
    assert decode_image(encoded(grey), "it", (3, 16, 20)).shape == (3, 16, 20)


@pytest.mark.parametrize(
    ("image", "message"),
    [(Image.new("RGBA", (4, 4)), "transparent"), (Image.new("1", (10_000, 10_000)), "past the limit")],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_ambiguous_and_huge_images_are_refused(image, message):
    with pytest.raises(AdvmsError, match=message):
        decode_image(encoded(image), "it")


@pytest.fixture
def mirror(splits, tmp_path, monkeypatch):
    """`mnist` is served from a folder, on loopback."""
    folder = write_idx(tmp_path / "mirror", splits)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in folder.iterdir()}
        monkeypatch.setitem(
            downloads.SOURCES, "mnist", downloads.Source(f"http://127.0.0.1:{server.server_port}/", sums)
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server, folder
        server.shutdown()


def test_a_download_is_cached_and_offline_the_message_says_what_to_do(mirror, splits, tmp_path):
    assert torch.equal(advms.load_data("mnist").train.x, splits[0].x)
    mirror[0].shutdown(), mirror[0].server_close()
    assert torch.equal(advms.load_data("mnist").test.x, splits[1].x)
    next((tmp_path / "cache/data/mnist").iterdir()).unlink()
    with pytest.raises(AdvmsError, match=r"Put .*t10k-images.* into .*cache"):
        advms.load_data("mnist")


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (mirror[1] / "t10k-labels-idx1-ubyte.gz").write_bytes(b"other")
    with pytest.raises(AdvmsError, match="checksum is wrong"):
        advms.load_data("mnist")
    assert not (tmp_path / "cache/data/mnist/t10k-labels-idx1-ubyte.gz").exists()


def test_unknown_sources_are_explained(tmp_path):
    with pytest.raises(AdvmsError, match="mnist, fashion-mnist, cifar10"):
        advms.load_data("minst")
    with pytest.raises(AdvmsError, match="Found no data set"):
        advms.load_data(tmp_path)
