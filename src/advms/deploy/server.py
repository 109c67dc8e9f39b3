"""Answering requests with a pool."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from torch import nn

from advms.attacks.courtesy import evaluating
from advms.data.images import is_image_shape
from advms.deploy.access import Access, bind
from advms.deploy.engine import Engine
from advms.deploy.limits import ServerLimits
from advms.deploy.probe import settled_shape
from advms.errors import AdvmsError
from advms.pool import Pool, PoolInfo, members_and_probs
from advms.threat import Threat


def serve(
    pool: nn.Module,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    scores: bool = False,
    runtime: str = "auto",
    allow_anonymous: bool = False,
    allowed_hosts: Iterable[str] = (),
    input_shape: Sequence[int] | None = None,
    bounds: tuple[float, float] | None = None,
    limits: ServerLimits | None = None,
    on_ready: Callable[[str], object] = lambda url: None,
) -> None:
    """Answer over the Open Inference Protocol and on `/predict`, until SIGTERM or Ctrl-C.

    Every row goes to a member drawn from the operating system's randomness, even if the pool has a
    seed. If the environment variable ADVMS_TOKEN is set, clients must send it as a bearer token.

    Args:
        pool: The pool, on the device that should do the work.
        host: The address to listen on. Any but loopback needs a token or `allow_anonymous`.
        port: The port, or 0 for a free one.
        scores: Also return each class's probability, which reveals the member that answered.
        runtime: "torch"; "onnx", which exports the pool first and is faster on a CPU; or "auto", which is
            "onnx" for built-in float32 members on the CPU.
        allow_anonymous: Listen beyond loopback without a token.
        allowed_hosts: Names beside `host` and localhost that clients may use when there is no token.
        input_shape: The shape of one input, if the pool does not record it.
        bounds: The lowest and highest input value, if the pool does not record them. For images the
            default is (0, 1).
        limits: The limits on each request and on the queue.
        on_ready: Called with the server's URL once it answers.
    """
    try:
        from advms.deploy.app import App
        from advms.deploy.process import run
    except ModuleNotFoundError as error:
        raise AdvmsError(f"The server needs {error.name}. Install advms with its serve extra: '.[serve]'.") from error
    pool, limits = pool if isinstance(pool, Pool) else Pool(*members_and_probs(pool)), limits or ServerLimits()
    access = Access.from_environment([host, *([allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)])
    info = _completed(pool.info, settled_shape(pool.info, pool.members[0], input_shape), bounds)
    with bind(host, port, beyond_loopback=allow_anonymous or access.token is not None) as bound, evaluating(pool):
        address, port, *_ = bound.getsockname()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        app = App(Engine(pool, info, scores, runtime), access, limits)
        run(app, bound, limits.client_timeout, lambda: on_ready(url))


def _completed(info: PoolInfo, shape: tuple[int, ...], bounds: tuple[float, float] | None) -> PoolInfo:
    """Fill in what the pool does not record. What it does record was audited, and cannot be changed here."""
    if info.table and bounds is not None:
        raise AdvmsError("A table has no common bounds. Its columns' rules apply.")
    info = replace(info, input_shape=shape)
    # An audit assumes these unless it is told otherwise, and they catch pixels that were not divided by 255.
    if bounds is None and info.threat is None and is_image_shape(shape):
        bounds = (0, 1)
    if bounds is not None:
        given = Threat(0, bounds=bounds)
        if info.threat and info.threat.bounds not in (None, given.bounds):
            raise AdvmsError(f"The pool has the bounds {info.threat.bounds}, not {given.bounds}.")
        info = replace(info, threat=given)
    return info
