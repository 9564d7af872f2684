"""Reads the text of a compiled program."""

from __future__ import annotations

import dataclasses
import math
import re

_ARRAY = re.compile(r"\b(pred|(?:bf|[fsuc])(\d+)\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<operands>[^)]*)\)")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.size * self.bits / 8


@dataclasses.dataclass(eq=False)
class Instruction:
    """`callees` are the computations that it names, in order. A computation is a list, with its root last."""

    opcode: str
    results: list[Array]
    operands: list[Instruction]
    attributes: str
    callees: list[list[Instruction]]

    @property
    def size(self) -> int:
        return sum(result.size for result in self.results)

    @property
    def bytes(self) -> float:
        return sum(result.bytes for result in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


def read_entry(text: str) -> list[Instruction]:
    """The entry computation. XLA prints it last, and everything before its first use."""
    computations: dict[str, list[Instruction]] = {}
    instructions: dict[str, Instruction] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if heading := re.match(r"(?:ENTRY )?%(\S+) .*\{$", line):
            current = computations[heading[1]] = []
        elif found := _INSTRUCTION.match(line):
            results = [
                Array(dtype, int(bits or 8), tuple(map(int, re.findall(r"\d+", shape))))
                for dtype, bits, shape in _ARRAY.findall(found["type"])
            ]
            attributes = line[found.end() :]
            operands = [instructions[name] for name in _names(found["operands"])]
            callees = [computations[name] for name in _names(attributes) if name in computations]
            current.append(Instruction(found["opcode"], results, operands, attributes, callees))
            instructions[found["name"]] = current[-1]
    return current


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)
