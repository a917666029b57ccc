"""Prints the seconds of one step of Opacus's ghost clipping on the model of `dp_sgd_step`.

Run it in an environment with torch and opacus: python -m benchmarks.opacus_step BUCKETS
"""

import sys
from importlib.metadata import version

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn

from benchmarks.timing import median_seconds

DIM = 16
UNITS = 128
BINS = 32
BATCH = 8192


class Tower(nn.Module):
    def __init__(self, numerics: int, buckets: int) -> None:
        super().__init__()
        sizes = [buckets] * 13 + [BINS] * numerics
        self.tables = nn.ModuleList(nn.Embedding(size, DIM) for size in sizes)
        self.dense = nn.Linear(len(sizes) * DIM + numerics, UNITS)

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([ids, (12 * numbers).long()], 1)
        embedded = [table(ids[:, i : i + 1]).flatten(1) for i, table in enumerate(self.tables)]
        return nn.functional.relu(self.dense(torch.cat([*embedded, numbers], 1)))


class TwoTowers(nn.Module):
    def __init__(self, buckets: int) -> None:
        super().__init__()
        self.public = Tower(7, buckets)
        self.sensitive = Tower(6, buckets)
        self.common = nn.Sequential(
            nn.Linear(2 * UNITS, UNITS),
            nn.ReLU(),
            nn.Linear(UNITS, UNITS),
            nn.ReLU(),
            nn.Linear(UNITS, 1),
        )

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        sides = (
            self.public(numbers[:, :7], ids[:, :13]),
            self.sensitive(numbers[:, 7:], ids[:, 13:]),
        )
        return self.common(torch.cat(sides, 1))[:, 0]


def main(buckets: int) -> None:
    rng = np.random.default_rng(0)
    model = TwoTowers(buckets)
    numbers = torch.rand(BATCH, 13)
    labels = (torch.rand(BATCH) < 0.25).float()
    ids = torch.from_numpy(rng.zipf(1.2, (BATCH, 26)) % buckets)
    model, optimizer, criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01, 0.9),
        criterion=nn.BCEWithLogitsLoss(),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(labels), BATCH),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode="ghost",
    )

    def step() -> None:
        optimizer.zero_grad()
        criterion(model(numbers, ids), labels).backward()
        optimizer.step()

    seconds = median_seconds({"opacus": step}, turns=3, calls=2, warm_up=1)["opacus"]
    print(version("opacus"), sum(p.numel() for p in model.parameters()), seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
