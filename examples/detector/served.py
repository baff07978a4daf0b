"""The trained detector, for `pointserve serve --model detector=examples.detector.served:model`."""

import torch

import pointserve
from examples.detector.network import Detector

network = Detector()
network.load_state_dict(torch.load("detector.pt"))
model = pointserve.Model(
    network,
    inputs={"points": ("float32", (-1, 3))},
    outputs={"boxes": ("float32", (-1, 7)), "scores": ("float32", (-1,))},
)
