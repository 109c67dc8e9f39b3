"""What the two ways of asking have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response
from torch import Tensor

from advms.deploy.engine import Answers
from advms.errors import AdvmsError


@dataclass(frozen=True)
class Question:
    """A request's rows, and how to put their answers in the form that it asked for."""

    x: Tensor
    reply: Callable[[Answers], Response]


def parse_json(text: bytes | memoryview, kind: Any, what: str) -> Any:
    try:
        return msgspec.json.decode(memoryview(text)[3:] if text[:3] == b"\xef\xbb\xbf" else text, type=kind)
    except msgspec.ValidationError as error:
        raise AdvmsError(f"Cannot read {what}: {error}.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AdvmsError(f"Cannot read {what}: {error}. It must be UTF-8 JSON, with no NaN or Infinity.") from error


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # kserve's client reads an error only under exactly this media type.
    return Response(msgspec.json.encode(content), status, headers, "application/json")
