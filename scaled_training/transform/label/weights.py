"""Finds the parameters that each step works for.

NNX puts no module names on the name stack, so there a parameter's path is a matmul's only name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp

from ...core.paths import Path
from ..boundary import Leaf
from ..flow import Carry, Flow, Link, is_linear
from ..program import Node, Step
from ..registry import Family, Trait


class Weights:
    """The nodes that are versions of named or differentiated arguments: transposed, sliced, cast or normalized."""

    def __init__(self, flow: Flow, arguments: Mapping[Node, Leaf]) -> None:
        self._leaves: dict[Node, tuple[Leaf, ...]] = {}
        for node, leaf in arguments.items():
            if node.has_type(jnp.floating) and (leaf.path or leaf.is_differentiated):
                self._leaves[node] = (leaf,)
        self._activations: set[Node] = set()
        self._trained = {leaf for leaf in arguments.values() if leaf.is_differentiated}
        for step in flow.steps:
            self._follow(step)
        self._modules = self._name_modules(flow)

    def __contains__(self, node: Node) -> bool:
        return node in self._leaves

    def __bool__(self) -> bool:
        return bool(self._leaves)

    def mark_trained(self, operands: Iterable[Node]) -> None:
        """These get a gradient. That is all that tells the parameters apart around a user's own `jax.grad`."""
        self._trained.update(leaf for node in operands if node not in self._activations for leaf in self.leaves(node))

    def leaves(self, node: Node) -> tuple[Leaf, ...]:
        """The arguments that the node is a version of."""
        return self._leaves.get(node, ())

    def read_by(self, step: Step) -> list[Leaf]:
        """The likeliest owner first: a declared parameter, or else the right-hand operand."""
        leaves = [leaf for node in reversed(step.inputs) for leaf in self.leaves(node)]
        return sorted(leaves, key=lambda leaf: not leaf.is_parameter)

    def factor_of(self, product: Step) -> Node | None:
        """Its weight. Where both factors are arguments, that is the likelier one, or else the right-hand one."""
        factors = [node for node in reversed(product.factors) if node in self]
        return max(factors, key=self._likeness, default=None)

    def is_stored(self, node: Node) -> bool:
        """Whether it is a version of parameters that a state holds, or that are stored in a format."""
        return self._is_version(node, lambda leaf: leaf.state is not None or leaf.stored is not None)

    def is_trained(self, node: Node) -> bool:
        return self._is_version(node, self._trained.__contains__)

    def module_of(self, product: Step) -> Path:
        """Attention multiplies what `attn/query` made by what `attn/key` made, so that matmul belongs to `attn`."""
        return self._modules.get(product, ())

    def _is_version(self, node: Node, test: Callable[[Leaf], bool]) -> bool:
        leaves = self.leaves(node)
        return bool(leaves) and node not in self._activations and all(leaf.path and test(leaf) for leaf in leaves)

    def _likeness(self, node: Node) -> tuple[bool, ...]:
        declared = max((leaf.is_parameter, bool(leaf.path)) for leaf in self.leaves(node))
        return self.is_stored(node), self.is_trained(node), *declared

    def _follow(self, step: Step) -> None:
        mixes_in_activations = self._mixes_in_activations(step)
        sources = _sources_of_version(step, mixes_in_activations)
        leaves = dict.fromkeys(leaf for node in sources for leaf in self.leaves(node))
        if leaves:
            self._leaves.update(dict.fromkeys(step.outputs, tuple(leaves)))
        if not step.place.is_backward and (mixes_in_activations or self._starts_an_activation(step)):
            self._activations.update(step.outputs)

    def _mixes_in_activations(self, step: Step) -> bool:
        tensors = [node for node in step.inputs if node.size > 1 and node.has_type(jnp.inexact)]
        if self._activations.isdisjoint(tensors):
            return False
        weights = [node for node in step.inputs if node in self and node not in self._activations]
        modulates_a_weight = step.has(Trait.MULTIPLIES) and any(is_linear(step, node) for node in weights)
        return not modulates_a_weight

    def _starts_an_activation(self, step: Step) -> bool:
        """An embedding does, and so does a matmul, unless it merges two parameters as LoRA may."""
        if not step.is_product:
            return step.has(Trait.LOOKS_UP)
        if not all(node in self and node not in self._activations for node in step.factors):
            return True
        leaves = [leaf for node in step.factors for leaf in self.leaves(node)]
        are_of_one_tree = len({leaf.argument for leaf in leaves}) == 1
        return not (are_of_one_tree or all(leaf.is_parameter for leaf in leaves))

    def _name_modules(self, flow: Flow) -> dict[Step, Path]:
        made_by: dict[Node, Path] = {}
        modules = {}
        for step in flow.steps:
            paths = [made_by[node] for node in step.inputs if node in made_by]
            owners = self.read_by(step) if step.is_product else []
            if owners:
                parts = "/".join(owners[0].path).split("/")
                made_by[step.result] = tuple(parts[:-1])
            elif paths:
                shared = common_start(paths)
                made_by.update(dict.fromkeys(step.outputs, shared))
                if step.is_product and len(paths) == 2:
                    modules[step] = shared
        return modules


def _sources_of_version(step: Step, mixes_in_activations: bool) -> list[Node]:
    """The operands that the step's results are versions of."""
    if isinstance(step, Link) and not isinstance(step, Carry):
        return step.inputs
    if step.is_move or step.family is Family.COLLECTIVES:
        return step.inputs[:1]
    if step.is_product or step.place.is_backward or not step.outputs:
        return []
    only_rescales = step.has(Trait.MULTIPLIES) and any(node.size == 1 for node in step.inputs)
    if mixes_in_activations and not only_rescales:
        return []
    if step.has(Trait.JOINS):
        return step.inputs
    # Adding a bias to an activation, or multiplying it by a gain, gives an activation and not a weight.
    return [node for node in step.inputs if node.shape == step.result.shape]


def common_start(paths: Sequence[Path]) -> Path:
    shared = []
    for keys in zip(*paths, strict=False):
        if len(set(keys)) > 1:
            break
        shared.append(keys[0])
    return tuple(shared)
