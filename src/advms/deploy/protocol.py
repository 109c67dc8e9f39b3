"""The Open Inference Protocol's requests and replies, with its binary tensor extension."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from starlette.responses import Response
from torch import Tensor

from advms.data.dataset import to_model_space
from advms.data.images import is_image_shape
from advms.deploy.engine import Answers, Engine
from advms.deploy.exchange import Question, json_response, parse_json
from advms.deploy.limits import ServerLimits
from advms.errors import AdvmsError, require_choice
from advms.pool import class_name
from advms.version import __version__

MODEL, MODEL_VERSION, INPUT = "advms", "1", "input"
SERVER_METADATA = {"name": "advms", "version": __version__, "extensions": ["binary_tensor_data"]}

_JSON_LENGTH = "inference-header-content-length"
_DTYPES = {"FP32": "<f4", "FP16": "<f2", "FP64": "<f8", "UINT8": "u1"}
_OUTPUT_DATATYPES = {"label": "INT64", "scores": "FP32"}
_Word = Annotated[str, msgspec.Meta(max_length=256)]


class _Parameters(msgspec.Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    classification: int | None = None


class _Output(msgspec.Struct):
    name: _Word
    parameters: _Parameters | None = None


class _Input(msgspec.Struct):
    name: _Word
    shape: Annotated[list[int], msgspec.Meta(max_length=32)]
    datatype: _Word
    parameters: _Parameters | None = None
    # Left as text until its length has been checked against the shape.
    data: msgspec.Raw = msgspec.Raw()


class _Request(msgspec.Struct):
    inputs: tuple[_Input]
    id: str | int | None = None
    parameters: _Parameters | None = None
    outputs: Annotated[list[_Output], msgspec.Meta(max_length=32)] | None = None


def model_metadata(engine: Engine) -> dict[str, Any]:
    shapes = {"label": [-1], "scores": [-1, engine.classes]}
    return {
        "name": MODEL,
        "versions": [MODEL_VERSION],
        "platform": engine.runtime,
        "inputs": [{"name": INPUT, "datatype": "FP32", "shape": [-1, *engine.input_shape]}],
        "outputs": [{"name": n, "datatype": _OUTPUT_DATATYPES[n], "shape": shapes[n]} for n in _offered(engine)],
        "parameters": {"class_names": [class_name(engine.info.class_names, label) for label in range(engine.classes)]},
    }


def read_inference(body: bytes, headers: Mapping[str, str], engine: Engine, limits: ServerLimits) -> Question:
    length = headers.get(_JSON_LENGTH, str(len(body)))
    if not re.fullmatch(r"[0-9]{1,18}", length) or int(length) > len(body):
        raise AdvmsError(f"Inference-Header-Content-Length must be from 0 to {len(body)}, not {length!r}.")
    request: _Request = parse_json(memoryview(body)[: int(length)], _Request, "the request")
    is_binary, request_id = _wanted_outputs(request, engine), request.id
    x = _tensor(request.inputs[0], memoryview(body)[int(length) :], engine.input_shape, limits)
    return Question(x, lambda answers: _reply(answers, is_binary, request_id))


def _offered(engine: Engine) -> list[str]:
    return ["label", "scores"] if engine.gives_scores else ["label"]


def _wanted_outputs(request: _Request, engine: Engine) -> dict[str, bool]:
    """For each output to send, whether it goes as binary."""
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    wanted = {}
    for output in request.outputs or map(_Output, _offered(engine)):
        require_choice("output", output.name, _offered(engine))
        asked = output.parameters or _Parameters()
        if asked.classification:
            raise AdvmsError("The server lacks the classification extension. The model's metadata has the class names.")
        wanted[output.name] = by_default if asked.binary_data is None else asked.binary_data
    return wanted


def _tensor(given: _Input, binary: memoryview, row_shape: tuple[int, ...], limits: ServerLimits) -> Tensor:
    require_choice("input", given.name, [INPUT])
    # UINT8 means pixels, which would silently divide any other input by 255.
    require_choice("datatype", given.datatype, [n for n in _DTYPES if n != "UINT8" or is_image_shape(row_shape)])
    shape, dtype = tuple(given.shape), np.dtype(_DTYPES[given.datatype])
    if shape[1:] != row_shape or shape[0] < 1:
        expected = ", ".join(map(str, row_shape))
        raise AdvmsError(f"The input must have shape [N, {expected}] with N of at least 1, not {given.shape}.")
    limits.require_rows(shape[0])
    declared = given.parameters and given.parameters.binary_data_size
    if declared is None and not binary:
        values = _json_values(bytes(given.data), shape, dtype)
    elif declared == len(binary) == math.prod(shape) * dtype.itemsize:
        values = np.frombuffer(binary, dtype).copy()
    else:
        raise AdvmsError(
            f"Shape {given.shape} in {given.datatype} takes {math.prod(shape) * dtype.itemsize} bytes, but "
            f"binary_data_size is {declared} and {len(binary)} bytes follow the JSON."
        )
    return to_model_space(torch.from_numpy(values.reshape(shape)))


def _json_values(text: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    mismatch = f"The input's data must be {math.prod(shape)} numbers, flat or nested as {list(shape)}."
    opening = re.match(rb"[\[\s]*", text)
    depth = opening[0].count(b"[") if opening else 0
    if not 1 <= depth <= len(shape) or text.count(b",") + 1 != math.prod(shape):
        raise AdvmsError(mismatch)
    lists = parse_json(text, _nested(depth, dtype.kind == "u"), "the input's data")
    try:
        with np.errstate(over="ignore"):  # An overflow becomes infinity, which is refused with its row.
            values = np.array(lists, dtype)
    except ValueError as error:
        raise AdvmsError(mismatch) from error
    # The same count in another nesting is usually an image with its channels last.
    if values.shape != (*shape[: depth - 1], math.prod(shape[depth - 1 :])):
        raise AdvmsError(f"{mismatch} It is nested as {list(values.shape)}.")
    return values


@cache
def _nested(depth: int, of_pixels: bool) -> Any:
    if depth:
        return list[_nested(depth - 1, of_pixels)]  # type: ignore[misc]
    return Annotated[int, msgspec.Meta(ge=0, le=255)] if of_pixels else float


def _reply(answers: Answers, is_binary: dict[str, bool], request_id: str | int | None) -> Response:
    tensors: dict[str, Any] = {"label": answers.labels, "scores": answers.scores}
    outputs, binary = [], b""
    for name, as_binary in is_binary.items():
        values = tensors[name]
        output = {"name": name, "datatype": _OUTPUT_DATATYPES[name], "shape": values.shape}
        if as_binary:
            output["parameters"] = {"binary_data_size": values.nbytes}
            binary += values.tobytes()
        else:
            output["data"] = values.ravel().tolist()
        outputs.append(output)
    echoed = {} if request_id is None else {"id": request_id}
    reply = {"model_name": MODEL, "model_version": MODEL_VERSION, **echoed, "outputs": outputs}
    if not binary:
        return json_response(reply)
    head = msgspec.json.encode(reply)
    return Response(head + binary, headers={_JSON_LENGTH: str(len(head))}, media_type="application/octet-stream")
