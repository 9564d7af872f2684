"""The second pass: what each value is, where it comes from and what it feeds. Labels follow the flow of data."""

from collections.abc import Sequence

from ...core.policy import Policy
from ..boundary import Leaf
from ..flow import Flow
from ..program import Node, Program, Step
from . import values
from .demands import Demands
from .layers import Layers
from .needs import Need
from .numbering import Numbering
from .recomputation import find_recomputed_from, mark_recomputed
from .roles import Role, Roles
from .state import Versions
from .training import find_optimizer, find_training
from .twins import Twins
from .updates import check_updates
from .vectors import check_vectors
from .weights import Weights

__all__ = ["Labels", "Need", "Role"]


class Labels:
    """What a value is depends on what lies upstream of it. What is demanded of it depends on what reads it.

    Attributes:
      gradients: what a backward pass computes.
      recomputed_from: the forward values from which a checkpoint, or a custom backward rule, computes others again.
      stored: values that are still as they were stored, with their formats.
      scaled: tensors that fit one scale.
      derived: what is computed from a stored value or a matmul.
      weights: the arguments that each node is a version of.
      layers: which matmuls are a model's layers.
      live: what the results and effects depend on.
      versions: which results are new versions of arguments.
    """

    def __init__(self, program: Program, arguments: Sequence[Leaf], results: Sequence[Leaf], policy: Policy) -> None:
        self.program, self.arguments, self.results, self.policy = program, arguments, results, policy
        self.flow = flow = Flow.of(program)
        self._check_overrides()
        given = dict(zip(program.inputs, arguments, strict=True))

        number = Numbering(flow)
        mark_recomputed(flow, number)
        self.recomputed_from = find_recomputed_from(flow)
        self.gradients = values.find_gradients(flow)
        self.stored = values.find_stored(flow, given)
        self.scaled = values.find_scaled(flow, self.stored)
        self.derived = flow.downstream([*self.stored, *(step.result for step in flow.products)])
        self.weights = Weights(flow, given)
        twins = Twins(flow, number, self.weights, dict(zip(program.outputs, results, strict=True)))
        self.weights.mark_trained(twins.differentiated())
        self.layers = Layers(flow, self.weights)
        self.versions = Versions(flow, program, arguments, results)

        effects = [node for step in flow.steps if step.origin.has_effects for node in step.inputs]
        self.live = flow.ancestors([*program.outputs, *effects])
        self._training = find_training(flow, self.live, twins)
        check_vectors(flow, given, self._training)
        check_updates(flow, given)
        self._optimizer = find_optimizer(flow, self.gradients, self._training)
        self._of_training, self._of_all = self._find_demands(given)
        self._roles = Roles(policy, flow, self.weights, self.layers, twins, self._training, self._needs_of)

    def demands_on(self, node: Node) -> Demands:
        """Where a gradient depends on the node, no reader counts unless a gradient depends on that too."""
        return self._of_training if node in self._training else self._of_all

    def roles(self, step: Step) -> list[Role]:
        """One role, unless a backward matmul may belong to several forward ones."""
        return self._roles.of(step)

    def _find_demands(self, given: dict[Node, Leaf]) -> tuple[Demands, Demands]:
        """Those within the part that trains, and those within the whole program."""
        flow, outputs = self.flow, self.program.outputs
        parameters = flow.downstream(node for node, leaf in given.items() if leaf.is_parameter)
        facts = self.gradients, self.layers, self.derived | parameters
        returned_gradients = [node for node in outputs if node in self.gradients]
        fed_back = [outputs[index] for index in self.versions.fed_back]
        return (
            Demands(flow.making(self._training), *facts, returned=returned_gradients, fed_back=[]),
            Demands(flow.making(self.live | self._training), *facts, returned=outputs, fed_back=fed_back),
        )

    def _needs_of(self, product: Step) -> frozenset[Need]:
        if product.result in self._optimizer:
            return frozenset([Need.OPTIMIZER])
        return self.demands_on(product.result).needs.of(product)

    def _check_overrides(self) -> None:
        places = {step.place for step in self.flow.steps}
        paths = {leaf.path for leaf in self.arguments} | {place.layer for place in places}
        scopes = {place.scope for place in places if place.scope}
        for policy in {self.policy} | scopes:
            policy.check_overrides(paths, "layer or parameter")
