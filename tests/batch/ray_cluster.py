"""A Ray cluster of a head and two workers on the loopback, which lives until standard input ends.

It prints its address, and kills a worker node when it reads a line. Run it with test_ray.py's environment.
"""

import sys
from unittest import mock

from ray.cluster_utils import Cluster

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "include_dashboard": False}
QUICK_TO_NOTICE_DEATH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
}

if __name__ == "__main__":
    cluster = Cluster()
    try:
        # That server asks for cloud metadata, even with the dashboard and usage statistics off.
        with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
            cluster.add_node(num_cpus=0, _system_config=QUICK_TO_NOTICE_DEATH, **NODE)
        workers = [cluster.add_node(num_cpus=1, **NODE) for _ in range(2)]
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(workers.pop(), allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()
