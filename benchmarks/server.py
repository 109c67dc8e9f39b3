"""`advms serve` beside a plain FastAPI route, and a soak with malformed requests. It runs on loopback.

    python benchmarks/server.py POOL DATA [--only speed soak]

POOL's members are copied until there are five. The clients share this machine's cores with the server, and
send requests that were encoded beforehand. Every label is checked against the members' own.
"""

import argparse
import asyncio
import copy
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httptools
import psutil
import torch
import uvloop
from common import machine

import advms

MEMBERS, CLIENTS, IMAGES = 5, 32, 180


@contextmanager
def started(*words):
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as process:
        try:
            yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2]), psutil.Process(process.pid)
        finally:
            process.terminate()


def post(path, head, binary=b""):
    text = json.dumps(head).encode()
    kind = f"Inference-Header-Content-Length: {len(text)}" if binary else "Content-Type: application/json"
    start = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{kind}\r\nContent-Length: {len(text) + len(binary)}\r\n\r\n"
    return start.encode() + text + binary


def inference(x, as_binary, **changes):
    binary = x.numpy().tobytes() if as_binary else b""
    content = {"parameters": {"binary_data_size": len(binary)}} if as_binary else {"data": x.flatten().tolist()}
    tensor = {"name": "input", "shape": [1, *x.shape], "datatype": "FP32", **content, **changes}
    return post("/v2/models/advms/infer", {"inputs": [tensor]}, binary)


def malformed(x):
    return [
        *(inference(x * torch.nan, as_binary) for as_binary in (True, False)),
        *(inference(x + 2, as_binary) for as_binary in (True, False)),
        inference(x[:, 1:], True),
        inference(x, True, datatype="FP16"),
        inference(x, False, datatype="BYTES"),
        inference(x, False, data=["a"] * x.numel()),
        post("/v2/models/advms/infer", []),
        post("/predict", {"not": "an image"}),
    ]


class Client(asyncio.Protocol):
    """Sends its next request as soon as the last is answered. A request with no right labels must get 400."""

    def __init__(self, requests, seconds, outcomes):
        self.requests, self.seconds, self.outcomes = requests, seconds, outcomes
        self.parser, self.done = httptools.HttpResponseParser(self), asyncio.Future()

    def connection_made(self, transport):
        self.transport = transport
        self.send_next()

    def connection_lost(self, error):
        self.outcomes["dropped"] += self.request is not None
        self.done.set_result(None)

    def send_next(self):
        self.request, self.right_labels = next(self.requests, (None, None))
        self.body, self.sent = b"", time.perf_counter()
        self.transport.write(self.request) if self.request else self.transport.close()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.seconds.append(time.perf_counter() - self.sent)
        status, reply = self.parser.get_status_code(), json.loads(self.body)
        if status == 200:
            label = reply["outputs"][0]["data"][0] if "outputs" in reply else reply["label"]
            self.outcomes["right" if label in self.right_labels else "wrong"] += 1
        else:
            self.outcomes["refused" if status == 400 and not self.right_labels else f"status {status}"] += 1
        self.send_next()


async def drive(port, requests, clients):
    """The requests per second, the median milliseconds of one, and a count of the outcomes."""
    loop, seconds, outcomes, start = asyncio.get_running_loop(), [], Counter(), time.perf_counter()
    links = [
        loop.create_connection(lambda: Client(requests, seconds, outcomes), "127.0.0.1", port) for _ in range(clients)
    ]
    await asyncio.gather(*(client.done for _, client in await asyncio.gather(*links)))
    return len(seconds) / (time.perf_counter() - start), 1000 * statistics.median(seconds), +outcomes


def speed(folder, server, images, right_labels, arguments):
    with started(Path(__file__).with_name("plain_server.py"), folder) as (plain, _):
        contenders = {
            "advms, binary": (server[0], [inference(x, True) for x in images]),
            "advms, JSON": (server[0], [inference(x, False) for x in images]),
            "FastAPI, def": (plain, [post("/def", {"pixels": x.flatten().tolist()}) for x in images]),
            "FastAPI, async def": (plain, [post("/async", {"pixels": x.flatten().tolist()}) for x in images]),
        }
        history = {(name, clients): [] for clients in (CLIENTS, 1) for name in contenders}
        for _, (name, clients) in itertools.product(range(1 + arguments.runs), history):
            port, requests = contenders[name]
            end = time.perf_counter() + arguments.seconds / (3 if clients == 1 else 1)
            endless = itertools.cycle(zip(requests, right_labels, strict=True))
            timed = itertools.takewhile(lambda _, end=end: time.perf_counter() < end, endless)
            *figures, outcomes = uvloop.run(drive(port, timed, clients))
            assert outcomes.keys() == {"right"}, outcomes
            history[name, clients].append(figures)
    print(f"{'':20}{CLIENTS} clients, requests/s (range)   one client, median ms")
    for name in contenders:
        # The first run is a warm-up.
        rates = [rate for rate, _ in history[name, CLIENTS][1:]]
        latency = statistics.median(ms for _, ms in history[name, 1][1:])
        print(f"{name:20}{statistics.median(rates):8.0f} ({min(rates):5.0f} to {max(rates):5.0f}) {latency:21.2f}")


def soak(folder, server, images, right_labels, arguments):
    port, process = server
    valid = itertools.cycle([(inference(x, n % 4 > 0), right_labels[n]) for n, x in enumerate(images)])
    bad = itertools.cycle([(request, set()) for request in malformed(images[0])])
    requests, total, memory = (next(valid if n % 10 else bad) for n in itertools.count()), Counter(), []
    for _ in range(10):
        total += uvloop.run(drive(port, itertools.islice(requests, arguments.requests // 10), CLIENTS))[2]
        memory.append(round(process.memory_info().rss / 2**20))
    print(f"Soak of {arguments.requests} requests: {dict(total)}\nThe server's MB after each tenth: {memory}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runtime", default="auto")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each contender's run under load")
    parser.add_argument("--requests", type=int, default=100_000, help="in the soak")
    arguments = parser.parse_args()
    loaded, images = advms.load_pool(arguments.pool), advms.load_data(arguments.data).test.first(IMAGES).x
    members = [copy.deepcopy(member) for member in itertools.islice(itertools.cycle(loaded.members), MEMBERS)]
    with torch.no_grad():
        right_labels = list(map(set, torch.stack([member(images).argmax(1) for member in members], 1).tolist()))
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        advms.save_pool(advms.Pool(members, info=loaded.info), folder)
        for part in arguments.only:
            with started(
                "-m",
                "advms",
                "serve",
                folder,
                "--port",
                "0",
                "--device",
                "cpu",
                "--runtime",
                arguments.runtime,
                "--json",
            ) as server:
                parts[part](folder, server, images, right_labels, arguments)
