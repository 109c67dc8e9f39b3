"""JSON files that say which format and version they are in."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from advms.errors import AdvmsError


def stamped(name: str, version: int, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": name, "format_version": version, **content}


@contextmanager
def read_document(path: Path, name: str, version: int, what: str) -> Iterator[dict[str, Any]]:
    """The content of a file of this version or an earlier one. Faults in taking it apart are blamed on the file."""
    try:
        content = json.loads(path.read_bytes())
        if content.get("format") != name:
            raise ValueError("it belongs to another program")
        if (found := content["format_version"]) not in range(1, version + 1):
            raise ValueError(f"it has format version {found}, and this advms reads up to {version}. Upgrade advms")
        yield content
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise AdvmsError(f"Cannot read {path} as {what}: {cause}.") from error
