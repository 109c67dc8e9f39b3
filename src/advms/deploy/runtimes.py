"""The two ways to run a served pool. Both draw from the operating system, even if the pool has a seed."""

import os
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from advms.attacks.fastpath import keep_freed_memory
from advms.attacks.logits import LogitReader
from advms.deploy.export import checked_onnx, load_onnxruntime
from advms.errors import AdvmsError, require_choice
from advms.models import BUILT_IN, describe_model
from advms.models.compact import compact_kind
from advms.pool import Pool, PoolInfo

Rows = NDArray[np.float32]

_ONLY_FATAL_ERRORS = 4


def choose_runtime(name: str, members: Sequence[nn.Module], device: torch.device) -> str:
    """onnxruntime is the faster on a CPU, but is chosen unasked only for members known to export faithfully."""
    require_choice("runtime", name, ("auto", "torch", "onnx"))
    tensors = [tensor for member in members for tensor in (*member.parameters(), *member.buffers())]
    suits_onnx = device.type == "cpu" and all(t.dtype == torch.float32 for t in tensors if t.is_floating_point())
    # onnxruntime would widen compact weights once and for all.
    suits_onnx = suits_onnx and not any(map(compact_kind, members))
    if name == "onnx" and not suits_onnx:
        raise AdvmsError("The onnx runtime is for members that are stored in float32 and run on the CPU. Use torch.")
    if name != "auto":
        return name
    is_built_in = all((describe_model(member) or {}).get("model") in BUILT_IN for member in members)
    return "onnx" if suits_onnx and is_built_in else "torch"


def in_torch(readers: Sequence[LogitReader], probs: Sequence[float], device: torch.device) -> Callable[[Rows], Rows]:
    pool = Pool(map(_Read, readers), probs)
    keep_freed_memory()

    @torch.no_grad()
    def logits(x: Rows) -> Rows:
        return pool(torch.from_numpy(x).to(device)).cpu().numpy()

    return logits


def in_onnxruntime(members: Sequence[nn.Module], probs: Sequence[float], info: PoolInfo) -> Callable[[Rows], Rows]:
    try:
        runtime, content = load_onnxruntime(), checked_onnx(Pool(members, probs, info=info)).content
    except AdvmsError as error:
        raise AdvmsError(f'{error} To serve without ONNX, pass --runtime torch (runtime="torch").') from error
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    # Idle threads that spin would take the cores that read the next requests.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def logits(x: Rows) -> Rows:
        draw = (np.frombuffer(os.urandom(4 * len(x)), np.uint32) >> 8).astype(np.float32) / 2**24
        try:
            return session.run(["logits"], {"input": x, "draw": draw})[0]
        except Exception as error:  # Its errors share no other base, and name the member's node.
            raise RuntimeError(re.sub(r"member_\d+", "member", str(error))) from None

    return logits


class _Read(nn.Module):
    def __init__(self, reader: LogitReader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, x: Tensor) -> Tensor:
        return self.reader(x)
