"""Frozen, validated settings. The only package that knows gin."""

from trainer.config.sections import Config, Input, Model, Recipe, Run, Runtime

__all__ = ["Config", "Input", "Model", "Recipe", "Run", "Runtime"]
