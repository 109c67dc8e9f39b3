"""The baseline for benchmarks/server.py: a plain FastAPI route that calls a random member on JSON input.

    python benchmarks/plain_server.py POOL

It runs the same modules as `advms serve`, on the same HTTP parser and event loop, with no access log.
"""

import json
import random
import socket
import sys

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import advms

pool, app = advms.load_pool(sys.argv[1]), FastAPI()


class Image(BaseModel):
    pixels: list[float]


@app.post("/def")
def classify(image: Image):
    with torch.inference_mode():
        logits = random.choice(pool.members)(torch.tensor(image.pixels).view(1, *pool.info.input_shape))
    return {"label": int(logits.argmax())}


@app.post("/async")
async def classify_on_the_event_loop(image: Image):
    return classify(image)


with socket.create_server(("127.0.0.1", 0)) as listener:
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
