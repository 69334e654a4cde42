"""Model-based control: iLQR with learned Gaussian process dynamics."""

from outrider.planning.controller import ILQRController
from outrider.planning.training import curious_ilqr

__all__ = ["ILQRController", "curious_ilqr"]
