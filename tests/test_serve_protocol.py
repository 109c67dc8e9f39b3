import gzip
import io
import json
import random
import struct
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from servers import INFER, SHAPE, Server, fragile_pool, request_for, rows, true_labels
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import advms
from advms.data.images import encode_png

ONE = rows(1)
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server.of(
        fragile_pool(), tmp_path_factory.mktemp("server"), "--model", "servers:Fragile", "--allow-host", "pool.test"
    ) as server:
        yield server
        assert server.log.read_text() == ""


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(x, **options):
    return [triton.InferInput("input", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **options)]


def binary(content=None, **changes):
    content = content or ONE.tobytes()
    head = request_for(ONE, **{"parameters": {"binary_data_size": len(content)}, **changes})
    del head["inputs"][0]["data"]
    return json.dumps(head).encode() + content, {LENGTH: len(json.dumps(head))}


def form(*files):
    part = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n%b\r\n'
    return b"".join(part % file for file in files) + b"--cut--\r\n", {
        "Content-Type": "multipart/form-data; boundary=cut"
    }


def test_triton_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("advms") and client.is_model_ready("advms", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("advms", "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("advms")
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, *SHAPE]}]
    assert metadata["outputs"] == [{"name": "label", "datatype": "INT64", "shape": [-1]}]
    assert metadata["parameters"]["class_names"] == list(fragile_pool().info.class_names)


@pytest.mark.parametrize("count", [1, 3, 4096])
def test_triton_at_its_defaults(client, count):
    x = rows(count)
    result = client.infer("advms", inputs(x))
    assert result.get_output("label")["parameters"] == {"binary_data_size": 8 * count}
    assert result.as_numpy("label").tolist() == true_labels(x)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_tritons_other_forms(client, compression, binary_in, binary_out):
    x = rows(20)
    result = client.infer(
        "advms",
        inputs(x, binary_data=binary_in),
        model_version="1",
        outputs=[triton.InferRequestedOutput("label", binary_data=binary_out)],
        request_id='é "7"',
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.as_numpy("label").tolist() == true_labels(x)
    assert result.get_response()["id"] == 'é "7"'
    assert ("data" in result.get_output("label")) != binary_out


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_other_datatypes(client, dtype):
    scale = 255 if dtype is np.uint8 else 1
    x = (rows(50) * scale).astype(dtype)
    expected = true_labels(x.astype(np.float32) / scale)
    assert client.infer("advms", inputs(x)).as_numpy("label").tolist() == expected
    if dtype is not np.float16:
        assert client.infer("advms", inputs(x, binary_data=False)).as_numpy("label").tolist() == expected


def test_triton_reads_errors(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*bounds are \[0, 1\]"):
        client.infer("advms", inputs(ONE * 255))
    with pytest.raises(InferenceServerException, match=r"\[404\].*/v2/models/advms/infer"):
        client.infer("other", inputs(ONE))


def test_a_reply_holds_labels_and_nothing_else(server):
    reply = server.ask(INFER, {**request_for(ONE), "unknown": 1, "parameters": {"seed": 1, "scores": True}})
    output = {"name": "label", "datatype": "INT64", "shape": [1], "data": true_labels(ONE)}
    assert reply.json == {"model_name": "advms", "model_version": "1", "outputs": [output]}
    assert set(reply.headers) <= {"date", "content-length", "content-type"}


def test_an_outputs_own_choice_of_form_wins(server):
    outputs = [{"name": "label", "parameters": {"binary_data": False}}]
    request = {**request_for(ONE), "outputs": outputs, "parameters": {"binary_data_output": True}}
    assert server.ask(INFER, request).labels == true_labels(ONE)


def test_json_as_people_write_it(server):
    x = rows(6).round()
    for data in (x, x.reshape(6, -1), x.astype(int)):
        text = json.dumps(request_for(x, data=data.tolist()), indent=2)
        assert server.ask(INFER, text.encode("utf-8-sig")).labels == true_labels(x)
    pieces = iter([text[:99].encode(), text[99:].encode()])
    assert server.ask(INFER + "/", pieces).labels == true_labels(x)


MISTAKES = [
    (request_for(ONE * 255), "bounds are [0, 1]"),
    (request_for(ONE - 1), "bounds are [0, 1]"),
    (request_for(ONE * np.nan), "no NaN"),
    (request_for(ONE, data=[1e300] * 60), "NaN or infinity"),
    (request_for(ONE[0]), "shape [N, 3, 4, 5]"),
    (request_for(ONE[:0]), "at least 1"),
    (request_for(ONE, shape=[-1, *SHAPE]), "at least 1"),
    (request_for(ONE, shape=[]), "shape [N, 3, 4, 5]"),
    (request_for(ONE, shape=[1.5, *SHAPE]), "shape[0]"),
    (request_for(ONE, data=ONE.transpose(0, 2, 3, 1).tolist()), "nested as [1, 4, 5, 3]"),
    (request_for(ONE, data=[[0.5] * 59, [0.5]]), "60 numbers"),
    (request_for(ONE, data=[0.5] * 59), "60 numbers"),
    (request_for(ONE, data=None), "60 numbers"),
    (request_for(ONE, data=["0.5"] * 60), "got `str`"),
    (request_for(ONE, data=[0.5] * 59 + [True]), "got `bool`"),
    (request_for(ONE, data=[0.5] * 59 + [None]), "got `null`"),
    (request_for(ONE, datatype="UINT8"), "got `float`"),
    (request_for(ONE, datatype="UINT8", data=[256] * 60), "<= 255"),
    (request_for(ONE, datatype="INT64"), "FP32"),
    (request_for(ONE, name="image"), "Choose from: input"),
    ({"inputs": request_for(ONE)["inputs"] * 2}, "length 1"),
    ({**request_for(ONE), "outputs": [{"name": "scores"}]}, "Choose from: label."),
    ({**request_for(ONE), "outputs": [{"name": "label", "parameters": {"classification": 2}}]}, "classification"),
    ({}, "inputs"),
    ([], "got `array`"),
    (b"", "no body"),
    (b"\xff\xfe", "JSON"),
    (b'{"x":' + b"[" * 100_000, "JSON"),
    (binary((ONE * np.nan).tobytes()), "row 0 holds NaN"),
    (binary(bytes(239)), "takes 240 bytes"),
    (binary(parameters={"binary_data_size": 8}), "binary_data_size is 8"),
    (binary(parameters={}), "binary_data_size is None"),
    *(((binary()[0], {LENGTH: length}), LENGTH) for length in ("-1", "x", "9999", "9" * 5000)),
    ((b"plain", {"Content-Encoding": "gzip"}), "as gzip"),
    ((gzip.compress(b"{}")[:-1], {"Content-Encoding": "gzip"}), "one whole gzip"),
    ((b"{}", {"Connection": "Upgrade", "Upgrade": "h2c"}), "without an Upgrade header"),
]


@pytest.mark.parametrize(("request_", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_gets_400_and_its_cause(server, request_, cause):
    assert cause in server.ask(INFER, *(request_ if isinstance(request_, tuple) else [request_])).error()


def test_damaged_requests_never_get_500(server):
    generator, png = random.Random(0), encode_png((ONE[0] * 255).astype(np.uint8))
    whole = [(INFER, json.dumps(request_for(ONE)).encode(), {}), (INFER, *binary())]
    whole += [("/predict", png, {}), ("/predict", *form(png))]
    statuses = set()
    for path, body, headers in whole * 150:
        damaged = bytearray(body)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(min(len(damaged), 150))
            damaged[at : at + generator.randint(0, 2)] = bytes([generator.choice(b'\0\xff"\\[]{},:-.019eu')])
        statuses.add(server.ask(path, bytes(damaged), headers).status)
    assert statuses == {200, 400}


def test_other_routes_methods_and_encodings(server):
    assert "/predict" in server.ask("/").error(404)
    assert "POST" in server.ask(INFER).error(405)
    assert "gzip or deflate" in server.ask(INFER, b"x", {"Content-Encoding": "br"}).error(415)
    assert server.ask("/v2/health/ready", method="HEAD").status == 200
    assert server.ask("/v2/health/ready").json == {"ready": True}


def test_an_image_gets_the_answer_that_predict_gives(server, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    seen = set()
    for number, (suffix, mode) in enumerate([("png", "RGB"), ("jpg", "RGB"), ("png", "L"), ("gif", "P")] * 4):
        pixels = np.random.default_rng(number).integers(0, 256, (7, 6, 3), np.uint8)
        Image.fromarray(pixels).convert(mode).save(file := tmp_path / f"{number}.{suffix}", exif=turned)
        [expected] = advms.predict(fragile_pool(), file)
        for request in ([file.read_bytes()], form(file.read_bytes())):
            assert server.ask("/predict", *request).json == {
                "predictions": [{"label": expected.label, "name": expected.name}]
            }
        seen.add(expected.name)
    assert len(seen) > 3


def test_mistaken_uploads(server):
    assert "as an image" in server.ask("/predict", {"age": 3}).error()
    assert "one file" in server.ask("/predict", *form(b"a", b"b")).error()
    assert "boundary" in server.ask("/predict", b"a", {"Content-Type": "multipart/form-data"}).error()


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(server, side):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = bytearray(file.getvalue())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    assert "pixels" in server.ask("/predict", bytes(png)).error(413)


def test_the_default_limits(server):
    assert "4096 rows" in server.ask(INFER, request_for(ONE, shape=[4097, *SHAPE])).error(413)
    assert "32 MB" in server.ask(INFER, b"", {"Content-Length": 2**40}).error(413)
    assert "32 MB" in server.ask(INFER, gzip.compress(bytes(2**25 + 1), 1), {"Content-Encoding": "gzip"}).error(413)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Origin": "http://localhost:2", "Host": "localhost:2"}, 200),
        # What a page sends once its own domain points at the server.
        ({"Origin": "http://page.test:2", "Host": "page.test:2"}, 403),
        ({"Host": "page.test"}, 403),
        ({"Host": "localhost.page.test"}, 403),
        ({"Host": "127.0.0.1.page.test"}, 403),
        ({"Host": "[::1]:2"}, 200),
        ({"Host": "Pool.Test.:2"}, 200),
    ],
)
def test_web_pages_cannot_reach_it(server, headers, status):
    for reply in (server.ask(INFER, request_for(ONE), headers), server.ask("/metrics", None, headers)):
        assert reply.status == status
        assert "access-control-allow-origin" not in reply.headers
