"""Bundle layers (Cao 2019), memory cascades (Kappel et al. 2021), and a bench to try them on."""

import cllib.source  # noqa: F401  (notes how the files stand before any is read)

# Lazily, so that `cllib --help` does not wait for PyTorch.
lazy import cllib.baselines as baselines
lazy from cllib.continual.agents import DDPG, DQL
lazy from cllib.continual.comparison import compare
lazy from cllib.continual.stream import Stream
lazy from cllib.continual.torch_method import TorchMethod
lazy from cllib.ideas.bioclock import Bioclock
lazy from cllib.ideas.bundle import BundleLinear
lazy from cllib.ideas.cascade import Cascade
lazy from cllib.learner.classifier import ContinualClassifier
lazy from cllib.learner.optimizer import PrecisionSGD

__all__ = [
    "DDPG",
    "DQL",
    "Bioclock",
    "BundleLinear",
    "Cascade",
    "ContinualClassifier",
    "PrecisionSGD",
    "Stream",
    "TorchMethod",
    "baselines",
    "compare",
]
