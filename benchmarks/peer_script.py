"""A peer as a command, to compare with `pointserve call`: `peer_script INPUT OUTPUT`."""

import pickle
import sys
from pathlib import Path

from benchmarks.worker import provide_pointserve_names


def run_peer(input_file: str, output_file: str) -> None:
    provide_pointserve_names(None)
    from benchmarks.peers import PEERS

    peer_name, workload, arguments = pickle.loads(Path(input_file).read_bytes())
    result = next(PEERS[workload][peer_name](**arguments)).call()
    Path(output_file).write_bytes(pickle.dumps(result, protocol=5))


if __name__ == "__main__":
    run_peer(*sys.argv[1:])
