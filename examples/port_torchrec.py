"""Swaps a TorchRec EmbeddingBagCollection for a hashed one, inside TorchRec's own DLRM. Needs torchrec.

python examples/port_torchrec.py
"""

import torch
import torchrec
from torchrec.models.dlrm import DLRM

import hashweave as hw

DIM = 16


class Interaction(hw.nn.DotInteraction):
    """Under the names by which DLRM passes its arguments."""

    def forward(self, dense_features: torch.Tensor, sparse_features: torch.Tensor) -> torch.Tensor:
        return super().forward(dense_features, sparse_features)


def main(steps: int = 100) -> list[float]:
    configs = [
        torchrec.EmbeddingBagConfig(100_000_000, DIM, name="user_table", feature_names=["user"]),
        torchrec.EmbeddingBagConfig(10_000_000, DIM, name="item_table", feature_names=["item", "history"]),
    ]
    # In place of torchrec.EmbeddingBagCollection(configs), which would take 7 GB.
    tables = hw.nn.HashedEmbeddingBagCollection(configs, hw.Memory("7MB"))
    model = DLRM(tables, 4, dense_arch_layer_sizes=[32, DIM], over_arch_layer_sizes=[64, 1])
    model.inter_arch = Interaction(order="torchrec")

    optimizer, losses = hw.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(steps):  # on synthetic clicks
        users, items, history = (
            torch.randint(10**8, (256,)),
            torch.randint(50, (256,)),
            torch.randint(10**7, (768,)),
        )
        lengths = torch.tensor([1, 1, 3]).repeat_interleave(256)
        ids = torchrec.KeyedJaggedTensor(
            ["user", "item", "history"], torch.cat([users, items, history]), lengths=lengths
        )
        logits = model(torch.randn(256, 4), ids)[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, (items % 2).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} at first, and {losses[-1]:.3f} after {steps} steps")
    return losses


if __name__ == "__main__":
    main()
