"""Runs the PTX that Triton compiles for a real card on a CPU, and models how long it would take."""

from .cards import CARDS, Card
from .code import Fault, Run
from .driver import Gpu
from .runtime import simulated

__all__ = ["CARDS", "Card", "Fault", "Gpu", "Run", "simulated"]
