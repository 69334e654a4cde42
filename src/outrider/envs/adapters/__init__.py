"""Adapters for third-party environment libraries."""
