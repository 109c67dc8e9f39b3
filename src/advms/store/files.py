"""Files that are either whole or absent, and tensors in them."""

import glob
import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from advms.errors import AdvmsError

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise AdvmsError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        # This also clears the drafts of writers that were killed.
        with suppress(OSError):
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
                leftover.unlink()


def output_folder(path: PathLike) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AdvmsError(f"Cannot use {folder} as an output folder: {error.strerror or error}.") from error
    return folder


def require_empty(path: PathLike) -> Path:
    """A folder that can be written to without replacing anything."""
    folder = output_folder(path)
    if any(folder.iterdir()):
        raise AdvmsError(f"{folder} is not empty. Choose a new folder.")
    return folder


def encode_tensors(tensors: Mapping[str, Tensor], notes: Any = None) -> bytes:
    # safetensors rejects channels-last and tied tensors, and orders several metadata keys at random.
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    return safetensors.torch.save(plain, None if notes is None else {"advms": json.dumps(notes)})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and notes that `encode_tensors` was given."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, notes = file.keys(), (file.metadata() or {}).get("advms", "null")
            return {name: file.get_tensor(name).clone() for name in names}, json.loads(notes)
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise AdvmsError(f"{path} is damaged ({error}). Delete it to redo that part of the work.") from error


def digest(tensors: Iterable[Tensor], notes: object = None) -> str:
    """A name for exactly these tensors and settings."""
    total = hashlib.sha256(repr(notes).encode())
    for tensor in tensors:
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
