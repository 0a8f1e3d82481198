"""The checks behind `ds4mlx doctor`: of the machine and the kernels, which need no weights, and of a model."""

from ds4mlx.tools.doctor.check import Check, without_paths
from ds4mlx.tools.doctor.demo import check_demo
from ds4mlx.tools.doctor.estimate import checkup_seconds
from ds4mlx.tools.doctor.kernels import Finding, can_run_kernels, examine
from ds4mlx.tools.doctor.model import check_model
from ds4mlx.tools.doctor.system import describe, describe_plan

__all__ = [
    "Check",
    "Finding",
    "can_run_kernels",
    "check_demo",
    "check_model",
    "checkup_seconds",
    "describe",
    "describe_plan",
    "examine",
    "without_paths",
]
