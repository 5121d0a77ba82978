"""Compresses a small transformer to a quarter of its bytes, and trains it to predict text.

python examples/compress_transformer.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import hashweave as hw


class ByteTransformer(nn.Module):
    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.bytes(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def main(steps: int = 300) -> list[float]:
    text = torch.tensor(list("\n".join(topics.values()).encode()))  # Python's own help pages
    model = ByteTransformer(width=64, depth=2, context=64)

    print(hw.compress(model, sum(parameter.nbytes for parameter in model.parameters()) // 4))
    optimizer = hw.optim.AdamW(model.parameters(), lr=2e-3)  # after compress, which changes the parameters

    windows, losses = text.unfold(0, 65, 1), []
    for step in range(steps):
        batch = windows[torch.randint(len(windows), (16,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
