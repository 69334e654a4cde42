"""Intrinsic rewards: novelty estimators, their encoders, and reward normalizers."""
