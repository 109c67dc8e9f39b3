"""The route for people: an image file or table rows in, class names out."""

from collections.abc import Mapping
from typing import Any

import python_multipart
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.responses import Response
from torch import Tensor

from advms.data.files import image_input
from advms.data.images import TooManyPixels, is_image_shape
from advms.deploy.engine import Answers, Engine
from advms.deploy.exchange import Question, json_response, parse_json
from advms.deploy.limits import Refusal, ServerLimits
from advms.errors import AdvmsError
from advms.pool import PoolInfo, class_name


def read_upload(body: bytes, headers: Mapping[str, str], engine: Engine, limits: ServerLimits) -> Question:
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        body = _only_part(body, headers["content-type"])
    if engine.info.table:
        x = engine.info.table.encode(_rows(body, limits))
    elif is_image_shape(engine.input_shape):
        x = _image(body, engine.input_shape, limits)
    else:
        raise AdvmsError("The pool takes neither images nor named columns. Use /v2/models/advms/infer.")
    return Question(x, lambda answers: _reply(answers, engine.info))


def _only_part(body: bytes, content_type: str) -> bytes:
    parts: list[bytearray] = []

    def begin() -> None:
        if parts:
            raise AdvmsError("The form must hold one file and nothing else.")
        parts.append(bytearray())

    def add(data: bytes, start: int, end: int) -> None:
        parts[0] += data[start:end]

    try:
        boundary = parse_options_header(content_type)[1][b"boundary"]
        python_multipart.MultipartParser(boundary, {"on_part_begin": begin, "on_part_data": add}).write(body)
    except (FormParserError, KeyError) as error:
        raise AdvmsError(f"Cannot read the body as a form with a boundary: {error}") from error
    return b"".join(parts)


def _rows(body: bytes, limits: ServerLimits) -> list[dict[str, Any]]:
    given = parse_json(body, Any, "the table rows")
    rows = given if isinstance(given, list) else [given]
    limits.require_rows(len(rows))
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise AdvmsError("Send a JSON object with a value for each column, or a list of such objects.")
    return rows


def _image(body: bytes, shape: tuple[int, ...], limits: ServerLimits) -> Tensor:
    try:
        return image_input(body, "the body", shape, int(limits.max_megapixels * 1e6))
    except TooManyPixels as error:
        raise Refusal(413, str(error)) from error


def _reply(answers: Answers, info: PoolInfo) -> Response:
    predictions = [{"label": label, "name": class_name(info.class_names, label)} for label in answers.labels.tolist()]
    if answers.scores is not None:
        for prediction, scores in zip(predictions, answers.scores.tolist(), strict=True):
            prediction["scores"] = scores
    return json_response({"predictions": predictions})
