"""Frozen, validated settings. The only package that knows gin."""

from trainer.config.sections import Benchmark, Config, Input, Model, Recipe, Run, Runtime

__all__ = ["Benchmark", "Config", "Input", "Model", "Recipe", "Run", "Runtime"]
