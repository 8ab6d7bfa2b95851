"""Starts a Ray cluster that can reach nothing but loopback, for the tests and benchmarks.

Ray contacts outside addresses as it starts, even with its statistics off. It therefore runs in a separate network
namespace, and each of those calls is turned off too.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def isolate_command(command: list[str]) -> list[str]:
    """Return a command that runs this one where loopback is the only network."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


def can_isolate() -> bool:
    if sys.platform != "linux" or not shutil.which("unshare"):
        return False
    return subprocess.run(isolate_command(["true"]), capture_output=True).returncode == 0


def is_isolated() -> bool:
    """Return whether there is no route at all, as in a new namespace."""
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


@contextmanager
def start_cluster(nodes: int) -> Iterator[tuple[Any, list[Any], Path]]:
    """Yield a cluster, its nodes of one CPU each, and the folder of its logs. The head only coordinates."""
    if not is_isolated():
        raise RuntimeError("Ray must be started through isolate_command().")
    with tempfile.TemporaryDirectory(prefix="ray") as temp_dir, socket.create_server(("127.0.0.1", 0)) as sink:
        Path(temp_dir, "ray_bootstrap_config.yaml").write_text("cluster_name: sandbox\nprovider: {type: local}\n")
        os.environ.update(
            HOME=temp_dir,
            RAY_TMPDIR=temp_dir,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{sink.getsockname()[1]}/",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        from ray.cluster_utils import Cluster

        memory_limit = {"object_store_memory": 100 << 20}
        cluster = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory_limit}
        )
        try:
            workers = [cluster.add_node(num_cpus=1, **memory_limit) for _ in range(nodes)]
            yield cluster, workers, Path(temp_dir)
        finally:
            cluster.shutdown()
