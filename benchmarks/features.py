"""For survey.py: each feature's work for one case, beside the same work in a peer."""

import http.client
import json
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torchattacks
from common import OneDrawPerBatch
from export import run_pool, session_for
from torch import nn
from torch.nn import functional

import advms

THREAT = advms.Threat("4/255")
STEPS, QUERIES, PEER_BATCH = 5, 20, 64


@dataclass
class Case:
    pool: advms.Pool
    model: Callable
    files: list
    rows: int
    all_x: torch.Tensor
    all_y: torch.Tensor
    device: str
    folder: Path

    def __post_init__(self):
        self.x, self.y = self.all_x[: self.rows].clone(), self.all_y[: self.rows].clone()
        self.members = list(self.pool.members)


class MeanOfMembers(nn.Module):
    """How another tool gets every member's gradient in each step."""

    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        return torch.stack([member(x) for member in self.members]).mean(0)


def attack(name, peer=None, wrapper=MeanOfMembers, **options):
    def contenders(case):
        ours = {"advms": partial(advms.attack, case.pool, case.x, case.y, THREAT, name, device=case.device, **options)}
        # On a mean of members, a search that ends at its first success has an easier job than on a pool.
        if not peer or (name in ("apgd", "square") and len(case.members) > 1):
            return ours
        model = wrapper(case.members).eval() if len(case.members) > 1 else case.members[0]
        batches = list(zip(case.x.split(PEER_BATCH), case.y.split(PEER_BATCH), strict=True))
        return ours | {"torchattacks": lambda: [peer(model, eps=THREAT.eps)(x, y).cpu() for x, y in batches]}

    return contenders


def audit(case):
    return {"advms": partial(advms.evaluate, case.pool, case.x, case.y, THREAT, device=case.device)}


def train(case):
    """Four times the rows, since training needs some to hold out and two classes."""
    x, y, count = case.all_x[: 4 * case.rows + 16].clone(), case.all_y[: 4 * case.rows + 16].clone(), len(case.members)

    def plain_loop():
        for model in (case.model().to(case.device) for _ in range(count)):
            optimiser, pgd = torch.optim.Adam(model.parameters()), torchattacks.PGD(model, THREAT.eps, steps=3)
            for batch, labels in zip(x.split(PEER_BATCH), y.split(PEER_BATCH), strict=True):
                optimiser.zero_grad()
                functional.cross_entropy(model(pgd(batch, labels)), labels.to(case.device)).backward()
                optimiser.step()

    options = {"model": case.model, "epochs": 1, "steps": 3, "ramp": 0, "device": case.device}
    return {"advms": partial(advms.train, (x, y), THREAT, count, **options), "plain loop": plain_loop}


def plain_switching(members, x):
    drawn = torch.randint(len(members), (len(x),))
    parts = {number: members[number](x[drawn == number]) for number in drawn.unique().tolist()}
    logits = x.new_empty(len(x), parts[int(drawn[0])].shape[1])
    for number, part in parts.items():
        logits[drawn == number] = part
    return logits


def forward(case):
    x = case.x.to(case.device)
    run = torch.no_grad()(lambda model: model(x).cpu())
    return {"advms": partial(run, case.pool), "plain loop": partial(run, partial(plain_switching, case.members))}


def predict(case):
    np.save(file := case.folder / "x.npy", case.x.numpy())

    @torch.no_grad()
    def plain():
        return plain_switching(case.members, torch.from_numpy(np.load(file)).to(case.device)).argmax(1).tolist()

    return {"advms": partial(advms.predict, case.pool, file), "plain loop": plain}


def load(case):
    advms.save_pool(case.pool, case.folder)

    def plain():
        return [case.model().load_state_dict(safetensors.torch.load_file(file)) for file in case.files]

    return {"advms": partial(advms.load_pool, case.folder, model=case.model), "safetensors": plain}


def import_(case):
    return {"advms": partial(advms.import_pool, case.files, case.model, out=case.folder, overwrite=True)}


def exported(case):
    """It is kept beside the members, since exporting takes far longer than running the file."""
    return case.files[0].with_name(f"pool-{len(case.members)}.onnx")


def onnx(case):
    if not exported(case).exists():
        advms.export_onnx(case.pool, exported(case))
    return {"advms": partial(run_pool, session_for(exported(case)), case.x.numpy())}


def serve(case):
    """One request with a binary tensor, to a server that is a thread of this process."""
    urls = queue.SimpleQueue()
    threading.Thread(target=partial(advms.serve, case.pool, port=0, on_ready=urls.put), daemon=True).start()
    connection, content = http.client.HTTPConnection(urls.get().removeprefix("http://")), case.x.numpy().tobytes()
    tensor = {
        "name": "input",
        "shape": case.x.shape,
        "datatype": "FP32",
        "parameters": {"binary_data_size": len(content)},
    }
    head = json.dumps({"inputs": [tensor]}).encode()

    def ask():
        connection.request(
            "POST", "/v2/models/advms/infer", head + content, {"Inference-Header-Content-Length": len(head)}
        )
        return json.load(connection.getresponse())["outputs"]

    return {"advms": ask}


def export(case):
    def plain():
        batch = ({0: torch.export.Dim.DYNAMIC},)
        for member in case.members:
            torch.onnx.export(member, (case.x[:3],), case.folder / "member.onnx", dynamic_shapes=batch, verbose=False)

    ours = {"advms": partial(advms.export_onnx, case.pool, exported(case), overwrite=True)}
    return ours | ({"torch.onnx.export": plain} if len(case.members) == 1 else {})


def report(case):
    result = advms.evaluate(case.pool, case.x, case.y, THREAT, "fgsm", device=case.device)
    return {"advms": partial(advms.write_report, case.folder / "report.html", result, case.pool, case.x)}


def sweep(case):
    """A finished sweep repeats nothing, so each run gets a new folder."""
    study = {"training_radii": [THREAT.eps], "members": [len(case.members)], "attack_radii": [THREAT.eps]}
    study |= {"training": {"epochs": 1, "steps": 1}, "attacks": [{"name": "pgd", "steps": STEPS}]}
    rows = advms.Split(case.all_x[-512:].clone(), case.all_y[-512:])
    data = advms.Data(rows, advms.Split(case.x, case.y), range(int(case.all_y.max()) + 1))
    options = {"data": data, "model": case.model, "device": case.device}
    return {"advms": lambda: advms.sweep(study, case.folder / os.urandom(4).hex(), **options)}


def at_the_usual_size(feature):
    """For work that does not depend on the inputs."""
    return lambda case: feature(case) if 1 < case.rows < 100 else None


FEATURES = {
    "fgsm": attack("fgsm", torchattacks.FGSM),
    "pgd": attack("pgd", partial(torchattacks.PGD, steps=STEPS), steps=STEPS),
    "eot": attack("pgd", partial(torchattacks.EOTPGD, steps=2, eot_iter=10), OneDrawPerBatch, steps=2, knowledge="eot"),
    "cw-pgd": attack("cw-pgd", steps=STEPS),
    "apgd": attack("apgd", partial(torchattacks.APGD, steps=STEPS), steps=STEPS),
    "square": attack("square", partial(torchattacks.Square, n_queries=QUERIES), steps=QUERIES),
    "arc": attack("arc", steps=1),
    "audit": audit,
    "train": train,
    "pool(x)": forward,
    "predict": predict,
    "report": report,
    "sweep": sweep,
    "load": at_the_usual_size(load),
    "import": at_the_usual_size(import_),
    "export": at_the_usual_size(export),
    "onnx": onnx,
    "serve": serve,
}
