"""A real Ray cluster that can reach nothing.

A starting Ray head queries cloud metadata addresses and listens on the routable one. So it runs only in a
new network namespace that has loopback alone, with a temporary home.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


def unshared(flag, setup, *command):
    """`command` in a new namespace, after the shell command `setup`."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, flag, "sh", "-c", f'{setup} && exec "$@"', "sh", *map(str, command)]


def why_not_sealable():
    if sys.platform != "linux":
        return "only Linux has network namespaces"
    try:
        subprocess.run(unshared("--net", "ip link set lo up", "true"), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"this machine cannot make a network namespace: {getattr(error, 'stderr', error)}"
    return None


def run_sealed(*python_arguments, **options):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]),
        }
        environment.pop("RAY_ADDRESS", None)
        command = unshared("--net", "ip link set lo up", sys.executable, *python_arguments)
        return subprocess.run(command, env=environment, **options)


@contextmanager
def ray_cluster():
    """A head that takes no work, with this process attached. Add workers with `add_worker`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not (
        Path.home() / "ray_bootstrap_config.yaml"
    ).exists():
        raise RuntimeError("Start a cluster only through run_sealed.")
    import ray
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 2**28}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        ray.init(cluster.address, logging_level="error")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_worker(cluster):
    return cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=2**28)
