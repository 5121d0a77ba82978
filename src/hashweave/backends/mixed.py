"""Lookups whose tables differ in dim or pooling.

Tables of one dim and pooling form a *group*. The lookup's `dim` is a *unit* that divides all their dims, and
its result [batch, features, unit] has the vectors side by side. A feature's number is that of its vector's
first unit. `field_features` has a row for each group, with -1 for the fields of other groups.
"""

from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, side_by_side
from hashweave.backends.rows import Contribution


def groups_of(bags: Bags, lookup: Lookup) -> list[tuple[Bags, Lookup]]:
    """Each group as an ordinary lookup, whose features may start at any unit and so overlap."""
    assert bags.field_features is not None
    groups = []
    for index, (dim, is_mean) in enumerate(zip(lookup.group_dims, lookup.group_means, strict=True)):
        features = lookup.features - dim // lookup.dim + 1
        mode = "mean" if is_mean else "sum"
        uniform = lookup._replace(dim=dim, features=features, mode=mode, group_dims=(), group_means=())
        field_features = bags.field_features[index]
        groups.append((Bags(bags.ids, bags.offsets, bags.weights, field_features, bags.constants), uniform))
    return groups


def contributions(grad: Tensor, winners: Tensor | None, bags: Bags, lookup: Lookup) -> list[Contribution]:
    """Return one contribution for each group, so that no backward kernel need know of groups or stages."""
    if lookup.stages > 1:
        winners = (
            winners.repeat(1, 1, lookup.stages) if winners is not None and lookup.mode == "max" else None
        )
        return [Contribution(grad.repeat(1, 1, lookup.stages), winners, bags, side_by_side(lookup))]
    if not lookup.group_dims:
        return [Contribution(grad, winners, bags, lookup)]
    joined = grad.flatten(1).contiguous()
    return [
        Contribution(joined.unfold(1, group.dim, lookup.dim), None, group_bags, group)
        for group_bags, group in groups_of(bags, lookup)
    ]
