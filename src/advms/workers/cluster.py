"""Workers on a Ray cluster that is already running."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from advms.devices import choose_device
from advms.errors import AdvmsError
from advms.version import __version__
from advms.workers.jobs import Job, Workers, run_in_worker

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise AdvmsError("A cluster needs Ray. Install advms with its 'ray' extra.") from error

_CHECK_SECONDS = 300


@contextmanager
def cluster_workers(address: str, folder: Path | None) -> Iterator[Workers]:
    """One lane per GPU of the cluster or, if it has none, per CPU."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            _attach(address)
            stack.callback(ray.shutdown)
        resource = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
        nodes = _ready([node for node in _living_nodes() if node["Resources"].get(resource, 0) >= 1], folder)
        if not nodes:
            raise AdvmsError(f"The cluster at {address} has no node with a CPU or a GPU to work on.")
        # Ray repeats a task whose node is lost. Training then goes on from its checkpoint.
        task = ray.remote(_run).options(num_cpus=1, num_gpus=int(resource == "GPU"), max_retries=3)
        submitted: list[Any] = []

        def lane(job: Job) -> Future[Any]:
            submitted[:] = ray.wait(submitted, num_returns=len(submitted), timeout=0)[1] if submitted else []
            submitted.append(task.remote(job, resource))
            return submitted[-1].future()

        stack.callback(lambda: [ray.cancel(each) for each in submitted])
        lanes = sum(int(node["Resources"][resource]) for node in nodes)
        yield Workers(torch.device("cpu"), [lane] * lanes, _CRASHES)


_CRASHES = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)


def _attach(address: str) -> None:
    # Given any other address, Ray would start a cluster of its own, which calls out to the network.
    meant = os.environ.get("RAY_ADDRESS") or address if address == "auto" else address
    if not re.fullmatch(r"auto|\S+:\d+", meant):
        raise AdvmsError(f"The cluster must be host:port, ray://host:port or auto, not {meant!r}. advms starts none.")
    try:
        ray.init(meant, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise AdvmsError(f"Cannot attach to the Ray cluster at {address}: {error}") from error


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _ready(nodes: list[dict[str, Any]], folder: Path | None) -> list[dict[str, Any]]:
    """The nodes that still live. Each must run this advms, and see a file just written to the output folder."""
    token = folder and folder / f".shared-{secrets.token_hex(8)}"

    # Defined here, so that it travels as code and also runs on a node that lacks advms.
    def inspect(version: str) -> str | None:
        try:
            import advms
        except ImportError:
            return "does not have advms installed"
        if advms.__version__ != version:
            return f"has advms {advms.__version__}, not {version}"
        if token and not (token.exists() and os.access(token.parent, os.W_OK)):
            return f"cannot read and write {token.parent}. Choose an output folder that all nodes share"
        return None

    try:
        if token:
            token.touch()
        pins = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        checks = [ray.remote(inspect).options(num_cpus=0, scheduling_strategy=pin).remote(__version__) for pin in pins]
        return [node for node, check in zip(nodes, checks, strict=True) if _passes(node, check)]
    finally:
        if token:
            token.unlink(missing_ok=True)


def _passes(node: dict[str, Any], check: Any) -> bool:
    try:
        fault = ray.get(check, timeout=_CHECK_SECONDS)
    except ray.exceptions.RayError as error:
        # Ray lists a lost node as alive until several heartbeats have failed.
        if all(node["NodeID"] != living["NodeID"] for living in _living_nodes()):
            return False
        fault = f"did not answer: {error}"
    if fault:
        raise AdvmsError(f"The cluster's node {node['NodeManagerHostname']} {fault}.")
    return True


def _run(job: Job, resource: str) -> Any:
    return run_in_worker(job, choose_device("cuda" if resource == "GPU" else "cpu"))
