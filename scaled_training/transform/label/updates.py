"""Refuses a step that changes an update of a 16-bit parameter after `dynamic_rescale` has rounded it."""

WRAP_WHOLE_OPTIMIZER = (
    "The updates of 16-bit parameters are rounded stochastically, and whatever scales one afterwards loses it. "
    "Wrap the whole chain: st.optim.dynamic_rescale(optax.chain(...), policy)."
)
