"""What a server accepts from its clients."""

import math
from dataclasses import dataclass, fields

from advms.errors import AdvmsError, require_count


@dataclass(frozen=True)
class ServerLimits:
    """The limits past which `serve` refuses a request.

    Attributes:
        max_body_mb: Megabytes of 2**20 bytes in one body, both as sent and once decompressed.
        max_rows: Rows in one request.
        max_megapixels: Millions of pixels in an image file, before it is resized.
        max_queue: Requests that have arrived and are not yet answered.
        client_timeout: Seconds that a client may stay idle, or take to send a request or to read a reply.
    """

    max_body_mb: float = 32
    max_rows: int = 4096
    max_megapixels: float = 64
    max_queue: int = 1024
    client_timeout: float = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif not (isinstance(value, int | float) and 0 < value < math.inf):
                raise AdvmsError(f"{field.name} must be a finite number above 0, not {value!r}.")

    @property
    def body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    def require_rows(self, rows: int) -> None:
        if rows > self.max_rows:
            raise Refusal(413, f"A request may hold {self.max_rows} rows, and this one holds {rows}. Split it.")


class Refusal(Exception):
    """Ends one request with this HTTP status. Any `AdvmsError` ends it with 400."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
