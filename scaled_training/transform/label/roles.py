"""What each step works for: its layer, the policy that follows from that, and what it needs."""

import dataclasses
from collections.abc import Callable

from ...core.paths import Path
from ...core.policy import Policy
from ..program import Node, Step
from .needs import Need
from .twins import Twin, Twins
from .weights import Weights


@dataclasses.dataclass(frozen=True)
class Role:
    """
    Attributes:
      chosen_by: "override" or "scope" if the user named the policy for this step, and otherwise empty.
      needs: a product's own, and those of its forward twin.
      weight: a product's factor that is its layer's weight.
      weight_is_certain: whether that is known to hold no examples.
      gives_weight_gradient: whether it gives the gradient of a named or differentiated argument.
      sums_over_examples: whether that argument is its layer's weight.
    """

    policy: Policy
    chosen_by: str
    parameter: Path
    module: Path
    needs: frozenset[Need] = frozenset()
    weight: Node | None = None
    weight_is_certain: bool = False
    gives_weight_gradient: bool = False
    sums_over_examples: bool = False


class Roles:
    def __init__(
        self,
        policy: Policy,
        weights: Weights,
        twins: Twins,
        training: set[Node],
        needs_of: Callable[[Step], frozenset[Need]],
    ) -> None:
        self._policy, self._weights, self._twins = policy, weights, twins
        self._training, self._needs_of = training, needs_of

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
            self._named_after(product, product),
            needs=self._needs(product),
            weight=self._weights.factor_of(product),
            weight_is_certain=self._weights.has_certain_weight(product),
        )

    def _of_backward_product(self, product: Step, twin: Twin) -> Role:
        is_for_weight = twin.operand is self._weights.factor_of(twin.step)
        return dataclasses.replace(
            self._named_after(product, twin.step),
            needs=self._needs(twin.step) | self._needs(product),
            weight=None if is_for_weight else self._weights.factor_of(product),
            weight_is_certain=self._weights.has_certain_weight(twin.step),
            gives_weight_gradient=twin.operand in self._weights,
            sums_over_examples=is_for_weight,
        )

    def _needs(self, product: Step) -> frozenset[Need]:
        """A recomputed product has to come out as the original did. A copy that is only logged asks nothing of it."""
        copies = self._twins.copies(product)
        if product.result in self._training:
            copies = [step for step in copies if step.result in self._training]
        return frozenset().union(*map(self._needs_of, copies))

    def _named_after(self, step: Step, namesake: Step) -> Role:
        paths = [leaf.path for leaf in self._weights.read_by(namesake) if leaf.path]
        module = self._weights.module_of(namesake)
        outer = step.place.scope or self._policy
        policy = outer.at(step.place.layer, module, *paths)
        chosen_by = ""
        if policy is not outer:
            chosen_by = "override"
        elif step.place.scope_is_explicit:
            chosen_by = "scope"
        return Role(policy, chosen_by, paths[0] if paths else (), module)


def _check_same_policy(product: Step, roles: list[Role]) -> None:
    if len({role.policy for role in roles}) > 1:
        names = dict.fromkeys("/".join(role.parameter or role.module) or "(unnamed)" for role in roles)
        raise ValueError(
            f"A backward matmul at {product.origin.line()} may belong to any of {', '.join(names)}, and an override "
            "gives those different policies. Take the gradient with st.grad or st.value_and_grad, which know whose it "
            "is, or put each layer under a st.policy_scope or a jax.named_scope of its own."
        )
