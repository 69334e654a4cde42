"""Transfer learning from previous tasks to a new task."""

from outrider.transfer.costly_features import CostlyFeatures, FitResult
from outrider.transfer.latent import LatentEncoder, latent_encoder

__all__ = ["CostlyFeatures", "FitResult", "LatentEncoder", "latent_encoder"]
