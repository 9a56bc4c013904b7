"""Frozen, validated settings. The only package that knows gin."""

from trainer.config.sections import Benchmark, Input, Model, Recipe, Role, Runtime, defaults, keys
from trainer.config.settings import Config, Layer

__all__ = [
    "Benchmark",
    "Config",
    "Input",
    "Layer",
    "Model",
    "Recipe",
    "Role",
    "Runtime",
    "defaults",
    "keys",
]
