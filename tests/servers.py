"""Real servers on loopback, and models whose answers are known."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

import advms

INFER = "/v2/models/advms/infer"
SHAPE = (3, 4, 5)
HOLD, RAISE, NAN = 0.125, 0.375, 0.625


class Server:
    """A Python process that prints its URL as JSON. It starts at once, and is waited for on first use."""

    def __init__(self, folder, *words, token=None):
        self.folder, self.token, self._port = folder, token, None
        self.log = folder / f"log-{id(self)}"
        paths = os.pathsep.join(str(Path(file).parents[up]) for file, up in ((__file__, 0), (advms.__file__, 1)))
        env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "ADVMS_TOKEN": token}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=folder,
                env={name: value for name, value in env.items() if value is not None},
                stdout=subprocess.PIPE,
                stderr=log,
            )

    @classmethod
    def of(cls, pool, folder, *options, token=None):
        advms.save_pool(pool, folder / "pool")
        return cls(folder, "-m", "advms", "serve", "pool", "--port", 0, "--json", *options, token=token)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def port(self):
        if self._port is None:
            line = self.process.stdout.readline()
            assert line, self.log.read_text()
            url = urlsplit(json.loads(line)["url"])
            assert url.hostname == "127.0.0.1"
            self._port = url.port
        return self._port

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def start(self, path, body=None, headers=None, method=None):
        """Send a request, and leave its reply for `finish`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        headers = ({"Authorization": f"Bearer {self.token}"} if self.token else {}) | (headers or {})
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, *request, **options):
        return finish(self.start(*request, **options))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").content.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.content = response.status, response.headers, response.read()

    @property
    def json(self):
        assert self.headers["content-type"] == "application/json"
        return json.loads(self.content)

    @property
    def labels(self):
        assert self.status == 200, self.content
        return self.json["outputs"][0]["data"]

    def error(self, status=400):
        assert self.status == status, self.content
        assert self.json.keys() == {"error"}
        return self.json["error"]


def finish(connection):
    try:
        return Reply(connection.getresponse())
    finally:
        connection.close()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def request_for(x, **changes):
    x = np.asarray(x)
    return {"inputs": [{"name": "input", "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist(), **changes}]}


class Fragile(nn.Module):
    """A fixed linear model. Three values of the first feature make it wait, raise, or compute NaN."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(60, 7, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        x = x.flatten(1)
        if (x[:, 0] == HOLD).any():
            Path("holding").touch()
            wait_until(lambda: not Path("holding").exists())
        if (x[:, 0] == RAISE).any():
            raise RuntimeError("a private detail")
        return ((x - 0.5) @ self.weight).masked_fill(x[:, :1] == NAN, torch.nan)


def three_to_two():
    return nn.Linear(3, 2)


def fragile_pool():
    info = advms.PoolInfo(SHAPE, ("zero", "one", "two", "three", "four", 'a "five"', "sechß"), advms.Threat(0.1))
    return advms.Pool([Fragile(), Fragile()], info=info)


def rows(count, seed=0, first=None):
    x = np.random.default_rng(seed).random((count, *SHAPE), np.float32)
    if first is not None:
        x[-1, 0, 0, 0] = first
    return x


def true_labels(x):
    return ((x.reshape(len(x), -1) - 0.5) @ Fragile().weight.detach().numpy()).argmax(1).tolist()
