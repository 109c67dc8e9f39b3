"""From the user's `device` and `cluster` to workers."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from advms.devices import Device, choose_device
from advms.errors import AdvmsError
from advms.workers.jobs import Workers


def open_workers(device: Device, cluster: str | None, folder: Path | None) -> AbstractContextManager[Workers]:
    """`folder` is where the jobs write."""
    if cluster is not None:
        if device not in (None, "auto"):
            raise AdvmsError("A cluster's nodes choose their own devices. Give a device or a cluster, not both.")
        from advms.workers.cluster import cluster_workers

        return cluster_workers(cluster, folder)
    devices = choose_devices(device)
    if len(devices) == 1:
        return nullcontext(Workers(devices[0]))
    from advms.workers.local import local_workers

    return local_workers(devices)


def choose_devices(device: Device) -> list[torch.device]:
    """One device, several joined by commas, or "all" GPUs."""
    if device == "all":
        return [choose_device(f"cuda:{n}") for n in range(torch.cuda.device_count())] or [choose_device()]
    names = [name.strip() for name in device.split(",")] if isinstance(device, str) else [device]
    return list(map(choose_device, names))
