"""Curricula, which select the task or the initial state of each training episode."""

from outrider.curricula.task_curriculum import curriculum
from outrider.curricula.teacher import Teacher

__all__ = ["Teacher", "curriculum"]
