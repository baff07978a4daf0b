"""Train a car detector on simulated scans, save it as detector.pt, evaluate it, and serve it.

Other arguments, such as --port, are passed to `pointserve serve`.
"""

import argparse
import os
import sys

import torch

from examples.detector.training import MATCH_IOU, evaluate_detector, simulate_scans, train_detector

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--steps", type=int, default=1000, help="training steps, of one scan each")
parser.add_argument("--scans", type=int, default=100, help="training scans")
options, serve_flags = parser.parse_known_args()

detector = train_detector(simulate_scans(range(options.scans)), options.steps)
torch.save(detector.state_dict(), "detector.pt")

unseen_scans = simulate_scans(range(options.scans, options.scans + options.scans // 4 + 1))
recall, precision = evaluate_detector(detector, unseen_scans)
print(
    f"On {len(unseen_scans)} unseen scans, at a 3-D IoU above {MATCH_IOU}: "
    f"recall {recall:.1%}, precision {precision:.1%}"
)

arguments = ["serve", "--model", "detector=examples.detector.served:model", *serve_flags]
print("Starting: pointserve", *arguments, flush=True)
os.execv(sys.executable, [sys.executable, "-m", "pointserve", *arguments])
