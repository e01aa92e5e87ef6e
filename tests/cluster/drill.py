"""Drills on three nodes that share only an S3 server. They need root, iproute2 and SeaweedFS's `weed`.

python -m tests.cluster.drill chaos [--queries 2000]
python -m tests.cluster.drill jobs
"""

import argparse
import json
import os
import sys

from tests.cluster.chaos import chaos
from tests.cluster.nodes import three_nodes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drill", choices=("chaos", "jobs"))
    parser.add_argument("--queries", type=int, default=2000, help="for chaos")
    parser.add_argument("--only", nargs="+", default=(), metavar="JOB", help="for jobs")
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.drill == "jobs":
        from tests.cluster.jobs import MODELS, download, every_job
    if not given.apart:
        for name in MODELS.values() if given.drill == "jobs" else ():
            download(name)
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        os.execvpe("unshare", [*apart, *sys.orig_argv, "--apart"], os.environ | {"HF_HUB_OFFLINE": "1"})
    with three_nodes() as cluster:
        print(json.dumps(chaos(cluster, given.queries) if given.drill == "chaos" else every_job(cluster, given.only)))
