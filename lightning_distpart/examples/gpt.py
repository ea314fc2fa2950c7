"""A small GPT over bytes, for rows that hold several documents."""

import torch
from torch import nn

from lightning_distpart import Packed

END_OF_TEXT = 256
VOCABULARY = 257
WIDTH = 96
HEADS = 4


class GPT(nn.Module):
    """Gives the logits of each position's next token. A token attends only to its own document."""

    def __init__(self, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(context, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        # torch's layers take a mask for each head, which is True where a token must not attend.
        blocked = ~Packed.attention_mask(batch)[:, 0].repeat_interleave(HEADS, dim=0)
        for layer in self.blocks:
            hidden = layer(hidden, blocked)
        return self.head(hidden)


def block() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, activation="gelu", batch_first=True, norm_first=True)
    layer.self_attn.dropout = 0.0  # it is slow on a CPU; the other layers keep theirs
    return layer
