"""Interfaces, space specifications, data types and numerical functions."""
