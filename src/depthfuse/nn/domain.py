"""Describes a network's training images, and measures how far another image is from them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DOMAIN_KEY = "domain.embeddings"  # in a network's state dict; the files of format version 4 do not have it
EMBEDDING_COUNT = 256

_NEIGHBOR_COUNT = 3
# The largest distance within the domain, as a fraction of the median distance between two training images. Duplicates
# among those images hardly change that median, whereas they reduce a distance to the nearest neighbor to 0.
_LIMIT_FRACTION = 0.95
_MIN_LIMIT = 0.1  # the cosine distance that a new view of one scene can reach, for training images that hardly vary


class DomainRecorder(nn.Module):
    """Stores the embeddings of the latest training images, as batch normalization stores their statistics."""

    embeddings: Tensor  # (EMBEDDING_COUNT, channels) unit vectors, the latest first, and then zeros

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", torch.zeros(EMBEDDING_COUNT, channels))

    def forward(self, features: Tensor, is_excluded: Tensor | None = None) -> Tensor:
        """Return (B, channels) pooled `features` as unit vectors. Training stores those that are not excluded."""
        embeddings = F.normalize(features.detach().float(), dim=1)
        if self.training:
            included = embeddings if is_excluded is None else embeddings[~is_excluded]
            self.embeddings.copy_(torch.cat([included, self.embeddings])[:EMBEDDING_COUNT])
        return embeddings


class DomainDistance(nn.Module):
    """Computes an image's mean cosine distance to the nearest training images, scaled so that 1 is the limit."""

    # Both are in the state dict, so that a trace holds neither.
    references: Tensor
    limit: Tensor

    def __init__(self, embeddings: Tensor) -> None:
        """`embeddings` are those of a `DomainRecorder` that has stored at least one."""
        super().__init__()
        references = embeddings[embeddings.any(dim=1)]
        self.register_buffer("references", references)
        self._neighbor_count = min(_NEIGHBOR_COUNT, len(references))
        limit = max(_LIMIT_FRACTION * float((1 - references @ references.T).median()), _MIN_LIMIT)
        self.register_buffer("limit", torch.tensor(limit, device=embeddings.device))

    def forward(self, embedding: Tensor) -> Tensor:
        """Return the (B,) scaled distances of (B, channels) unit vectors."""
        similarities = (embedding @ self.references.T).topk(self._neighbor_count).values
        return (1 - similarities.mean(dim=1)) / self.limit
