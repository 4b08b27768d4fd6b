"""Keep a job on a real cluster and MinIO alive through faults: python -m tests.chaos --faults 100"""

import argparse
import functools
import os
import random
import shutil
import signal
import sys
import tempfile

from tests.chaos.faults import FAULTS
from tests.chaos.run import survive

if __name__ == "__main__":
    names = [fault.__name__ for fault in FAULTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT", help=", ".join(names))
    parser.add_argument("--folder", help="an empty one, for MinIO's data and each process's log")
    options = parser.parse_args()
    minio = shutil.which("minio") or sys.exit("minio is not on the PATH")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the servers are ended too.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    rng, kinds = random.Random(options.seed), [fault for fault in FAULTS if fault.__name__ in options.only]
    faults = [fault for _ in range(options.faults) for fault in rng.sample(kinds, len(kinds))][: options.faults]
    os.makedirs(folder := os.path.abspath(options.folder or tempfile.mkdtemp(prefix="dstream-chaos-")), exist_ok=True)
    print(f"seed {options.seed}; the logs are in {folder}", flush=True)
    survive(faults, folder, minio, options.seed, functools.partial(print, flush=True))
