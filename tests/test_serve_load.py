import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from servers import (
    HOLD,
    INFER,
    NAN,
    RAISE,
    Fragile,
    Server,
    finish,
    fragile_pool,
    request_for,
    rows,
    true_labels,
    wait_until,
)

from advms.deploy.batching import Batcher

QUEUE, TOKEN = 8, "s3cret"
HEAD = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n".encode()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    common = ("--model", "servers:Fragile", "--max-queue", QUEUE, "--max-body-mb", 0.25, "--scores")
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Server.of(fragile_pool(), tmp_path_factory.mktemp("server"), *common, *own, token=TOKEN)
            )
            for own in ((), ("--client-timeout", 0.5), ())
        ]


@pytest.fixture
def server(servers):
    yield servers[0]
    wait_until(lambda: servers[0].metric("advms_queued_requests") == 0)


@pytest.fixture
def impatient(servers):
    return servers[1]


@contextmanager
def held(server):
    """Keeps the model busy with one request, so that others queue up behind it."""
    x, flag = rows(1, first=HOLD), server.folder / "holding"
    connection = server.start(INFER, request_for(x))
    wait_until(flag.exists)
    try:
        yield
    finally:
        flag.unlink()
    assert finish(connection).labels == true_labels(x)


def queued(server, batches):
    connections = [server.start(INFER, request_for(x)) for x in batches]
    wait_until(lambda: server.metric("advms_queued_requests") == len(batches) + 1)
    return connections


def read_to_the_end(connection):
    with connection, suppress(ConnectionError):
        return b"".join(iter(lambda: connection.recv(2**16), b""))
    return b""


def test_the_token(server):
    for wrong in ("", "Bearer", "Bearer s3cre", "Bearer s3crét", f"Basic {TOKEN}", TOKEN):
        for path in (INFER, "/predict", "/metrics", "/v2/models/advms"):
            reply = server.ask(path, None, {"Authorization": wrong})
            assert "Bearer" in reply.error(401) and reply.headers["www-authenticate"] == "Bearer"
    assert server.ask("/v2/health/ready", None, {"Authorization": ""}).status == 200
    assert server.ask("/v2", None, {"Authorization": f"bearer {TOKEN}", "Host": "any.test"}).status == 200
    assert server.ask("/v2", None, {"Origin": "http://page.test"}).status == 403


def test_scores_are_the_members_probabilities(server):
    x = rows(5)
    _, scores = server.ask(INFER, request_for(x)).json["outputs"]
    assert scores["shape"] == [5, 7]
    assert torch.allclose(torch.tensor(scores["data"]).view(5, 7), Fragile()(torch.tensor(x)).softmax(1), atol=1e-6)
    assert [output["name"] for output in server.ask("/v2/models/advms").json["outputs"]] == ["label", "scores"]


def test_waiting_requests_run_as_one_batch(server):
    batches = [rows(count, seed=count) for count in range(1, QUEUE)]
    with held(server):
        connections = queued(server, batches)
        before = server.metric("advms_batch_rows_count")
    assert [finish(each).labels for each in connections] == [true_labels(x) for x in batches]
    assert server.metric("advms_batch_rows_count") == before + 1


def test_concurrent_clients_get_their_own_answers(server):
    batches = [rows(1 + seed % 5, seed) for seed in range(300)]
    with ThreadPoolExecutor(QUEUE) as threads:
        labels = list(threads.map(lambda x: server.ask(INFER, request_for(x)).labels, batches))
    assert labels == [true_labels(x) for x in batches]


@pytest.mark.parametrize(("value", "status", "cause"), [(NAN, 400, "row 1"), (RAISE, 500, "log")])
def test_a_row_that_breaks_the_model_harms_only_its_request(server, value, status, cause):
    with held(server):
        before, broken, after = queued(server, [rows(3), rows(2, first=value), rows(4, seed=1)])
    assert finish(before).labels == true_labels(rows(3)) and finish(after).labels == true_labels(rows(4, seed=1))
    message = finish(broken).error(status)
    assert cause in message and "private" not in message
    assert status == 400 or "a private detail" in server.log.read_text()


def test_a_full_queue_gets_503_while_the_model_is_busy(server):
    refused = server.metric("advms_requests_total", route="infer", status="503")
    with held(server):
        connections = queued(server, [rows(1)] * (QUEUE - 1))
        reply = server.ask(INFER, request_for(rows(1)))
        assert "queue is full" in reply.error(503) and reply.headers["retry-after"] == "1"
        assert server.ask("/v2/health/live").status == 200
    assert all(finish(each).labels == true_labels(rows(1)) for each in connections)
    assert server.metric("advms_requests_total", route="infer", status="503") == refused + 1


def test_the_rows_of_a_client_that_left_are_not_computed(server):
    with held(server):
        gone, staying = queued(server, [rows(30), rows(2)])
        gone.close()
        before = server.metric("advms_batch_rows_sum")
    assert finish(staying).labels == true_labels(rows(2))
    assert server.metric("advms_batch_rows_sum") == before + 2


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_an_oversized_body_gets_its_413_however_it_is_sent(server, headers):
    for body in (bytes(2**24), iter([bytes(2**20)] * 16)):
        assert "0.25 MB" in server.ask(INFER, body, headers).error(413)


def test_unfinished_uploads_hold_bounded_memory_and_no_place_in_the_queue(server):
    large = json.dumps(request_for(rows(150))).encode()
    with ExitStack() as stack:
        stalled = 0
        while server.ask(INFER, large).status != 503 and stalled < 40:
            stack.enter_context(server.connect()).sendall(HEAD + b"Content-Length: 262144\r\n\r\n" + bytes(262143))
            stalled += 1
            # If the next request overtook this upload, the upload would be the one that is refused.
            for _ in range(5):
                server.ask("/v2/health/live")
        assert 16 <= stalled < 40
        assert server.ask(INFER, request_for(rows(1))).labels == true_labels(rows(1))
    wait_until(lambda: server.ask(INFER, large).status == 200)


def test_stalled_clients_are_cut_off(impatient):
    stalls = [b"", b"PO", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{", HEAD + b"Content-Length: 999999999\r\n\r\n"]
    connections = [impatient.connect() for _ in stalls]
    for connection, sent in zip(connections, stalls, strict=True):
        connection.sendall(sent)
    assert [read_to_the_end(each)[:12] for each in connections] == [b"", b"", b"", b"", b"HTTP/1.1 413"]
    assert impatient.log.read_text() == ""


def test_a_trickle_does_not_keep_a_connection_alive(impatient):
    with impatient.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(HEAD + b"Content-Length: 9999\r\n\r\n")
        for _ in range(400):
            connection.sendall(b" ")
            time.sleep(0.05)


def test_a_client_that_never_reads_is_cut_off(impatient):
    body = json.dumps({**request_for(rows(1)), "id": "x" * 250_000}).encode()
    with impatient.connect() as connection, pytest.raises(ConnectionError):
        for _ in range(2000):
            connection.sendall(HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            time.sleep(0.01)


def test_triton_carries_on_after_its_idle_connection_is_closed(impatient):
    tensor = triton.InferInput("input", rows(1).shape, "FP32").set_data_from_numpy(rows(1))
    with triton.InferenceServerClient(f"127.0.0.1:{impatient.port}") as client:
        for pause in (0, 0.7):
            time.sleep(pause)
            result = client.infer("advms", [tensor], headers={"Authorization": f"Bearer {TOKEN}"})
            assert result.as_numpy("label").tolist() == true_labels(rows(1))


def test_a_slow_model_does_not_count_against_the_client(impatient):
    with held(impatient):
        time.sleep(1.2)


@pytest.mark.parametrize("start", [HEAD + b"Long: ", b""])
def test_an_endless_head_or_pipeline_is_cut_off(server, start):
    piece = b"x" * 2**15 if start else b"GET /v2 HTTP/1.1\r\n\r\n" * 1000
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(1000):
            connection.sendall(piece)
    assert server.ask("/v2").status == 200


def test_sigterm_finishes_the_accepted_requests(servers):
    server, body = servers[2], json.dumps(request_for(rows(1))).encode()
    idle, uploading = server.connect(), server.connect()
    uploading.sendall(HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body[:9])
    with held(server):
        connections = queued(server, [rows(2), rows(3)])
        server.process.send_signal(signal.SIGTERM)
        assert read_to_the_end(idle) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        uploading.sendall(body[9:])
    assert [finish(each).labels for each in connections] == [true_labels(rows(2)), true_labels(rows(3))]
    assert read_to_the_end(uploading).startswith(b"HTTP/1.1 200")
    assert server.process.wait(30) == 0
    assert server.log.read_text() == ""


def test_a_long_request_takes_turns_with_short_ones():
    batches = []

    def work(x):
        batches.append(x.tolist())
        return -x

    async def ask():
        batcher = Batcher(work, batch_rows=4)
        futures = [batcher.submit(x, lambda: False) for x in (np.arange(10), np.array([50]), np.array([60]))]
        with batcher:
            return await asyncio.gather(*futures)

    assert [each.tolist() for each in asyncio.run(ask())] == [[-n for n in range(10)], [-50], [-60]]
    assert batches == [[0, 1, 2, 3], [50, 60, 4, 5], [6, 7, 8, 9]]
