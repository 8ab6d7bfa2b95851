"""A Ray cluster for tests and benchmarks that can reach nothing but loopback.

Ray contacts outside addresses as it starts, even with its statistics off. So it runs in a network namespace of its
own, with each of those calls turned off too.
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


def isolated(command: list[str]) -> list[str]:
    """The command, run where loopback is the only network."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


def can_isolate() -> bool:
    if sys.platform != "linux" or not shutil.which("unshare"):
        return False
    return subprocess.run(isolated(["true"]), capture_output=True).returncode == 0


def is_isolated() -> bool:
    """Whether there is no route at all, as in a new namespace."""
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


@contextmanager
def cluster(nodes: int) -> Iterator[tuple[Any, list[Any], Path]]:
    """Yield a cluster, its nodes of one CPU each, and the folder of its logs. The head only coordinates."""
    if not is_isolated():
        raise RuntimeError("Ray must be started through isolated().")
    with tempfile.TemporaryDirectory(prefix="ray") as scratch, socket.create_server(("127.0.0.1", 0)) as sink:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("cluster_name: sandbox\nprovider: {type: local}\n")
        os.environ.update(
            HOME=scratch,
            RAY_TMPDIR=scratch,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{sink.getsockname()[1]}/",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        from ray.cluster_utils import Cluster

        small = {"object_store_memory": 100 << 20}
        running = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
        try:
            yield running, [running.add_node(num_cpus=1, **small) for _ in range(nodes)], Path(scratch)
        finally:
            running.shutdown()
