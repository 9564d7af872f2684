"""The program that the passes hand each other: steps that read and write nodes. It holds types, and no arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive, primitives

from ..core.paths import Path
from .place import Place
from .registry import Facts, Family, Trait, facts_of

StepType = TypeVar("StepType", bound="Step")
_is_subtype = functools.cache(jnp.issubdtype)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A variable or a constant, in the user's own type. `literal` is a constant's value, if it is a plain number."""

    aval: Any
    is_constant: bool = False
    literal: complex | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)

    @property
    def dtype(self) -> Any:
        """None for what is no array, such as a token."""
        return getattr(self.aval, "dtype", None)

    @property
    def is_literal(self) -> bool:
        return self.literal is not None

    @property
    def is_zero(self) -> bool:
        return self.literal == 0

    @property
    def is_tensor(self) -> bool:
        """Whether it is worth holding in fewer bits."""
        return self.has_type(jnp.float32) and self.size > 1

    def has_type(self, kind: Any) -> bool:
        return self.dtype is not None and _is_subtype(self.dtype, kind)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What it takes to apply an equation's primitive again, and to name the user's line.

    Attributes:
      context: JAX's settings for the equation, such as its compute type.
      name_stack: within the step's own program.
      result_types: as the equation has them, before a `Step.permutation`.
      sources: the equation's source, then those of the inlined calls that it was in, innermost first.
    """

    primitive: Primitive
    context: Any
    name_stack: Any
    sources: tuple[source_info_util.SourceInfo, ...]
    result_types: tuple[Any, ...]
    has_effects: bool

    def line(self) -> str:
        """The user's file and line."""
        return next(filter(None, self.frames(1)), "")

    def frames(self, count: int) -> list[str]:
        """For each source, that many of the user's frames."""
        return [source_info_util.summarize(source, count) for source in self.sources]


@dataclasses.dataclass(eq=False, kw_only=True)
class Step:
    """One primitive, applied. A step of this very type runs as written, on dequantized values.

    Attributes:
      programs: those of a `Call`.
      permutation: a transposition of a matmul's result, which the matmul does itself.
      parameter: in a plan, the path of the parameter that the step works for.
      module: in a plan, for a matmul without a parameter, what the paths behind its operands have in common.
    """

    name: str
    params: Mapping[str, Any]
    inputs: list[Node]
    outputs: list[Node]
    origin: Origin
    place: Place
    programs: Sequence[Program] = ()
    permutation: tuple[int, ...] | None = None
    parameter: Path = ()
    module: Path = ()

    @property
    def facts(self) -> Facts:
        return facts_of(self.name)

    @property
    def family(self) -> Family | None:
        return self.facts.family

    def has(self, traits: Trait) -> bool:
        """Whether its primitive has any of these traits."""
        return bool(self.facts.trait_bits & traits._value_)  # the passes ask this very often, and `&` on flags is slow

    @property
    def is_product(self) -> bool:
        """Whether it is a matmul or a convolution that a policy applies to. Comments say "matmul" for both."""
        if self.family is not Family.BILINEAR or self._is_entrywise_dot:
            return False
        return all(node.has_type(jnp.floating) and node.size for node in (*self.factors, self.result))

    @property
    def _is_entrywise_dot(self) -> bool:
        """Whether it is a `*`, perhaps with a sum, that `einsum` wrote as a matmul: a norm's gain, or its gradient."""
        if self.origin.primitive is not primitives.dot_general_p:
            return False
        (contracted, _), (batch, _) = self.params["dimension_numbers"]
        have_free_axes = [len(node.shape) > len(contracted) + len(batch) for node in self.factors]
        return bool(batch) and not (any(have_free_axes) if contracted else all(have_free_axes))

    @property
    def is_move(self) -> bool:
        """Whether its results hold its first operand's entries, perhaps in another type."""
        if self.has(Trait.PAIRS):
            return len(self.inputs) == 1
        return self.family is Family.MOVES or self.has(Trait.CASTS)

    @property
    def keeps_values(self) -> bool:
        """Whether it is a move that would do the same to data under any scale."""
        condition = self.facts.keeps_values_if
        return self.is_move and (condition is None or condition(self.params, self.inputs[0].dtype))

    @property
    def factors(self) -> list[Node]:
        """What a matmul multiplies. A ragged one reads its group sizes too."""
        return self.inputs[:2]

    @property
    def result(self) -> Node:
        return self.outputs[0]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def as_a(self, kind: type[StepType], **fields: Any) -> StepType:
        """This step as one of another type, with that type's own fields and any changes."""
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Step)}
        return kind(**shared | fields)

    def captured(self) -> list[Node]:
        """The variables that its sub-programs read from the programs around them."""
        return list(dict.fromkeys(node for program in self.programs for node in program.captured()))

    def reads(self) -> list[Node]:
        return self.inputs + self.captured() if self.programs else self.inputs

    def reading(self, others: Mapping[Node, Node]) -> Self:
        """A copy that reads other nodes, in its sub-programs too."""
        inputs = [others.get(node, node) for node in self.inputs]
        return self.replace(inputs=inputs, programs=[program.reading(others) for program in self.programs])

    def pruned(self, needed: set[Node]) -> Step:
        """The step without the parts that these nodes don't need."""
        return self


@dataclasses.dataclass(eq=False, kw_only=True)
class Call(Step):
    """A step that runs sub-programs. Its first `carries` inputs are fed back from one iteration to the next."""

    carries: int = 0

    @property
    def body(self) -> Program:
        return self.programs[-1]

    def arguments(self, program: Program) -> list[tuple[Node, Node]]:
        """Each operand that enters one of the programs, with its node in there."""
        first = len(self.inputs) - len(program.inputs)  # a `Cond` has its index in front
        return list(zip(self.inputs[first:], program.inputs, strict=True))

    def pruned(self, needed: set[Node]) -> Step:
        return self.replace(programs=[program.pruned() for program in self.programs])


class Scan(Call):
    """Its inputs are the carries, then the stacks that it slices. Its body captures the rest."""

    @property
    def length(self) -> int:
        return self.params["length"]

    @property
    def slices(self) -> list[tuple[Node, Node]]:
        """Each stack that it reads, with the body's node for a slice of it."""
        return self.arguments(self.body)[self.carries :]

    @property
    def stacks(self) -> list[tuple[Node, Node]]:
        """Each stack that it writes, with the body's node for a slice of it."""
        return list(zip(self.outputs, self.body.outputs, strict=True))[self.carries :]

    def pruned(self, needed: set[Node]) -> Step:
        return _without_unneeded_results(self, needed)


class Checkpoint(Call):
    """The backward half of a `jax.checkpoint`. Its body captures all that it reads."""

    def pruned(self, needed: set[Node]) -> Step:
        return _without_unneeded_results(self, needed)


class While(Call):
    """Its programs are the condition and the body. Its inputs are all carries, and they capture the rest."""


class Cond(Call):
    """Its programs are the branches. Its inputs are the index, then theirs."""


class ShardMap(Call):
    """`jax.shard_map`."""


class ShardedJit(Call):
    """A `jit` that has shardings. One without them is inlined."""


class Annotated(Call):
    """A call that only gives XLA a hint about its body."""


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Node]
    steps: list[Step]
    outputs: list[Node]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for program in step.programs:
                yield from program.all_steps()

    def captured(self) -> list[Node]:
        """The variables that it reads from the programs around it."""
        own = set(self.inputs)
        read = []
        for step in self.steps:
            own.update(step.outputs)
            read += step.reads()
        return [node for node in dict.fromkeys(read + self.outputs) if node not in own and not node.is_constant]

    def reading(self, others: Mapping[Node, Node]) -> Program:
        """A copy that reads, and returns, other nodes."""
        steps = [step.reading(others) for step in self.steps]
        return Program(self.inputs, steps, [others.get(node, node) for node in self.outputs])

    def pruned(self) -> Program:
        """Without the steps that neither a result nor an effect needs."""
        needed, live = set(self.outputs), []
        for step in reversed(self.steps):
            if step.origin.has_effects or not needed.isdisjoint(step.outputs):
                live.append(step.pruned(needed))
                needed.update(live[-1].reads())
        return Program(self.inputs, live[::-1], self.outputs)


def _without_unneeded_results(call: Call, needed: set[Node]) -> Call:
    """Drops the results that aren't needed, and the inputs that only they need."""
    kept = {index for index, node in enumerate(call.outputs) if node in needed}
    while True:  # a carry is needed if the body reads it for something that is
        body = Program([], call.body.steps, [call.body.outputs[index] for index in sorted(kept)]).pruned()
        captured = set(body.captured())
        read = {index for index, node in enumerate(call.body.inputs) if node in captured}
        carries = {index for index in read | kept if index < call.carries}
        if carries <= kept:
            break
        kept |= carries
    used = sorted(read | carries)
    body.inputs = [call.body.inputs[index] for index in used]
    return call.replace(
        inputs=[call.inputs[index] for index in used],
        outputs=[call.outputs[index] for index in sorted(kept)],
        programs=[body],
        carries=len(carries),
    )
