"""What each step works for: its layer, the policy that follows from that, and what it needs."""

import collections
import dataclasses
from collections.abc import Callable, Hashable

from ...core.paths import Path, matched_start
from ...core.policy import Policy
from ..flow import Flow
from ..program import Node, Step
from .layers import Layers
from .needs import Need
from .twins import Twin, Twins
from .weights import Weights


@dataclasses.dataclass(frozen=True)
class Role:
    """
    Attributes:
      chosen_by: "override" or "scope" if the user named the policy for this step, and otherwise empty.
      default: the policy that it would have without that choice.
      is_named_alone: whether the override names this very layer, and no other matmul.
      needs: a matmul's own, and those of the forward matmul that it differentiates.
      weight: a matmul's factor that is its layer's weight.
      weight_is_certain: whether that is known to hold no examples.
      weight_has_rival: whether the other factor may as well be the weight.
      weight_sides: the inputs and outputs of its layer.
      gives_weight_gradient: whether it gives the gradient of a named or differentiated argument.
      sums_over_examples: whether that argument is its layer's weight.
    """

    policy: Policy
    chosen_by: str
    default: Policy
    parameter: Path
    module: Path
    is_named_alone: bool = False
    needs: frozenset[Need] = frozenset()
    weight: Node | None = None
    weight_is_certain: bool = False
    weight_has_rival: bool = False
    weight_sides: tuple[int, int] = (1, 1)
    gives_weight_gradient: bool = False
    sums_over_examples: bool = False


class Roles:
    def __init__(
        self,
        policy: Policy,
        flow: Flow,
        weights: Weights,
        layers: Layers,
        twins: Twins,
        training: set[Node],
        needs_of: Callable[[Step], frozenset[Need]],
    ) -> None:
        self._policy, self._weights, self._layers, self._twins = policy, weights, layers, twins
        self._training, self._needs_of = training, needs_of
        self._layers_under: dict[Path, set[Hashable]] = collections.defaultdict(set)
        for product in flow.products:
            if not product.place.is_backward and Need.OPTIMIZER not in needs_of(product):
                layer = self._paths(product, product)[2:] or product.origin.line()
                self._layers_under[self._overridden_path(product)].add(layer)

    def of(self, step: Step) -> list[Role]:
        if not step.is_product:
            return [self._named_after(step, step)]
        twins = self._twins.of(step)
        if not self._twins.is_certain(step):
            _check_same_policy(step, [self._named_after(step, twin.step) for twin in twins])
        twins = [twin for twin in twins if twin.step.result in self._training] or twins
        return [self._of_backward_product(step, twin) for twin in twins] or [self._of_product(step)]

    def _of_product(self, product: Step) -> Role:
        return dataclasses.replace(
            self._in_layer_of(product, product), needs=self._needs(product), weight=self._weights.factor_of(product)
        )

    def _of_backward_product(self, product: Step, twin: Twin) -> Role:
        is_for_weight = twin.operand is self._weights.factor_of(twin.step)
        return dataclasses.replace(
            self._in_layer_of(product, twin.step),
            needs=self._needs(twin.step) | self._needs(product),
            weight=None if is_for_weight else self._weights.factor_of(product),
            gives_weight_gradient=twin.operand in self._weights,
            sums_over_examples=is_for_weight,
        )

    def _in_layer_of(self, product: Step, forward: Step) -> Role:
        """What the three matmuls of a layer have in common."""
        role, weights = self._named_after(product, forward), self._weights
        is_layer = role.chosen_by == "override" and Need.OPTIMIZER not in self._needs_of(forward)
        are_parameters = {weights.is_stored(x) or weights.is_trained(x) for x in forward.factors}
        return dataclasses.replace(
            role,
            is_named_alone=is_layer and len(self._layers_under[self._overridden_path(forward)]) == 1,
            weight_is_certain=self._layers.has_certain_weight(forward),
            weight_has_rival=all(x in weights for x in forward.factors) and len(are_parameters) == 1,
            weight_sides=self._layers.weight_sides(forward),
        )

    def _needs(self, product: Step) -> frozenset[Need]:
        """A recomputed matmul has to come out as the original did. A copy that is only logged asks nothing of it."""
        copies = self._twins.copies(product)
        if product.result in self._training:
            copies = [step for step in copies if step.result in self._training]
        return frozenset().union(*map(self._needs_of, copies))

    def _paths(self, step: Step, namesake: Step) -> tuple[Path, ...]:
        """What an override can match: its linen modules, its NNX module, and then its parameters."""
        parameters = [leaf.path for leaf in self._weights.read_by(namesake) if leaf.path]
        return step.place.layer, self._weights.module_of(namesake), *parameters

    def _overridden_path(self, product: Step) -> Path:
        """The start of its path, up to the last part that its override matches."""
        for pattern, _ in reversed((product.place.scope or self._policy).overrides):
            for path in self._paths(product, product):
                if start := matched_start(pattern, path):
                    return start
        return ()

    def _named_after(self, step: Step, namesake: Step) -> Role:
        layer, module, *parameters = self._paths(step, namesake)
        outer = step.place.scope or self._policy
        policy, parameter = outer.at(layer, module, *parameters), next(iter(parameters), ())
        if policy is not outer:
            return Role(policy, "override", outer, parameter, module)
        return Role(policy, "scope" if step.place.scope_is_explicit else "", self._policy, parameter, module)


def _check_same_policy(product: Step, roles: list[Role]) -> None:
    if len({role.policy for role in roles}) > 1:
        names = dict.fromkeys("/".join(role.parameter or role.module) or "(unnamed)" for role in roles)
        raise ValueError(
            f"A backward matmul at {product.origin.line()} may belong to any of {', '.join(names)}, and an override "
            "gives those different policies. Take the gradient with st.grad or st.value_and_grad, which know whose it "
            "is, or put each layer under a st.policy_scope or a jax.named_scope of its own."
        )
