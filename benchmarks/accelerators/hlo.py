"""Reads an optimised XLA program, as text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_LAUNCH_NOTHING = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}


class Kernel(NamedTuple):
    name: str
    bytes: int
    """Its inputs and outputs, whole, even if it reads only part of one."""
    cycles: int
    """As the TPU's compiler estimates them; 0 on a GPU."""
    source: str


def _bytes(shape: str) -> int:
    return sum(
        math.prod(map(int, filter(None, sides.split(","))))
        * (1 if kind == "pred" else int(re.sub(r"\D", "", kind)))
        // (1 if kind == "pred" else 8)
        for kind, sides in _ARRAY.findall(shape)
    )


def kernels(program: str) -> Iterator[Kernel]:
    sizes: dict[str, int] = {}
    for name, shape, opcode, operands, rest in _INSTRUCTION.findall(program.partition("ENTRY")[2]):
        if opcode in ("while", "conditional", "call"):
            raise ValueError(f"%{name} is a {opcode}, whose kernels cannot be counted.")
        sizes[name] = _bytes(shape)
        if opcode not in _LAUNCH_NOTHING:
            read = sum(sizes[operand] for operand in set(re.findall(r"%([^\s,]+)", operands)))
            cycles = re.search(r'"estimated_cycles":"(\d+)"', rest)
            source = re.search(r'op_name="([^"]*)"', rest)
            yield Kernel(
                name,
                read + sizes[name],
                int(cycles[1]) if cycles else 0,
                source[1] if source else "",
            )


def bytes_moved(program: str) -> int:
    return sum(kernel.bytes for kernel in kernels(program))


def cycles(program: str) -> int:
    return sum(kernel.cycles for kernel in kernels(program))
