"""Finite MDPs: visit statistics, and planning under model uncertainty."""
