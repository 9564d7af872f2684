"""The second pass: what each value is, where it comes from and what it feeds. Labels follow the flow of data."""

import dataclasses

import jax.numpy as jnp

from ...core.paths import Path
from ...core.policy import Policy
from ..boundary import Leaf
from ..program import Node, Program, Step
from . import values
from .flow import Flow, is_move, is_product
from .needs import Need, Needs
from .parameters import Owners
from .state import Versions


@dataclasses.dataclass(frozen=True)
class Role:
    """What a step works for."""

    policy: Policy
    chosen_by: str  # "override" or "scope" if the user named the policy for this step, and otherwise empty
    parameter: Path
    module: Path
    need: Need = Need.NOTHING  # for a product, what it or its forward twin feeds
    gives_weight_gradient: bool = False  # or that of any differentiated argument
    weight: Node | None = None  # a product's factor that is its layer's weight
    sums_over_examples: bool = False  # whether it gives the gradient of that weight


class Labels:
    def __init__(self, program: Program, arguments: list[Leaf], results: list[Leaf], policy: Policy, carry: bool):
        flow, given = Flow(program), dict(zip(program.inputs, arguments, strict=True))
        self.flow, self.policy, self.arguments, self.results = flow, policy, arguments, results
        self.program = program
        self._check_overrides(flow)
        self.gradients = values.find_gradients(flow)
        self.streams = values.find_streams(flow, self.gradients)
        self.costly = values.find_costly_operands(flow, self.gradients)
        self.stored = values.find_stored(flow, {node: leaf.stored for node, leaf in given.items() if leaf.stored})
        self.scaled = values.find_scaled(flow, self.stored)
        self.derived = flow.downstream([*self.stored, *(step.outputs[0] for step in flow.products)])
        parameters = flow.downstream(node for node, leaf in given.items() if leaf.is_parameter)
        self.plain_sums = values.find_plain_sums(flow, self.derived | parameters)
        self.returned = flow.upstream(program.outputs, lambda step, x: is_move(step) and x.has_type(jnp.floating))
        self.versions = Versions(flow, program, arguments, results, carry)
        fed_back = [x for i, x in enumerate(program.outputs) if results[i].slot or i in self.versions.carried]
        self.needs = Needs(flow, fed_back, self.gradients)
        self._owners = Owners(flow, given, dict(zip(program.outputs, results, strict=True)))
        self.weights = self._owners.leaves

    def roles(self, step: Step) -> list[Role]:
        """One role, unless a backward product has several possible twins."""
        if not is_product(step):
            return [self._role(step, step)]
        twins, own = self._owners.twins.get(step, []), self._need(step)
        roles = []
        for twin in twins:
            is_for_weight = twin.operand is self._weight_of(twin.step)
            role = self._role(step, twin.step, max(self._need(twin.step), own), twin.operand in self.weights)
            weight = None if is_for_weight else self._weight_of(step)
            roles.append(dataclasses.replace(role, weight=weight, sums_over_examples=is_for_weight))
        return roles or [dataclasses.replace(self._role(step, step, own), weight=self._weight_of(step))]

    def _weight_of(self, product: Step) -> Node | None:
        """Where both factors are arguments: a declared parameter, then a named one, then the right-hand one."""
        factors = [node for node in reversed(product.factors) if node in self.weights]
        return max(factors, key=lambda x: max((y.is_parameter, bool(y.path)) for y in self.weights[x]), default=None)

    def _need(self, product: Step) -> Need:
        return max(map(self.needs.of, self._owners.copies.get(product, [product])))

    def _role(self, step: Step, named: Step, need: Need = Need.NOTHING, gives_weight_gradient: bool = False) -> Role:
        paths = [leaf.path for leaf in self._owners.read_by(named) if leaf.path]
        module, outer = self._owners.modules.get(named, ()), step.place.scope or self.policy
        policy = outer.at(step.place.layer, module, *paths)
        chosen_by = "override" if policy is not outer else "scope" if step.place.scope_is_explicit else ""
        return Role(policy, chosen_by, paths[0] if paths else (), module, need, gives_weight_gradient)

    def _check_overrides(self, flow: Flow) -> None:
        places = {step.place for step in flow.steps}
        paths = {*(leaf.path for leaf in self.arguments), *(place.layer for place in places)}
        for policy in {self.policy, *(place.scope for place in places if place.scope)}:
            policy.check_overrides(paths, "layer or parameter")
