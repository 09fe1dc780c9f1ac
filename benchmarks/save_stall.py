"""How long a checkpoint of 400 MB stops training, with and without BackgroundSaving, beside a bare torch.save.

The model is an MLP of 33 million weights with AdamW. A stall runs from the end of a batch to the start of the next.
Training goes on for long enough between saves that no write waits for the one before.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import _harness
import torch
from torch import nn

SAVES, BATCHES_BETWEEN = 4, 12


def measure(contender: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    from composer import Callback, Trainer
    from composer.callbacks import BackgroundSaving
    from composer.models import ComposerClassifier

    width, stalls = 64 if options.quick else 2048, []

    class Stalls(Callback):
        ended: float | None = None

        def batch_end(self, state: Any, logger: Any) -> None:
            _harness.synchronize()
            self.ended = time.perf_counter() if int(state.timestamp.batch) % BATCHES_BETWEEN == 0 else None
            if contender == "torch.save" and self.ended:
                torch.save([net.state_dict(), optimizer.state_dict()], Path(folder, f"{len(stalls)}.pt"))

        def batch_start(self, state: Any, logger: Any) -> None:
            stalls.extend([time.perf_counter() - self.ended] if self.ended else [])

    net = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        trainer = Trainer(
            model=ComposerClassifier(net, train_metrics=[]),
            train_dataloader=[(torch.randn(128, width), torch.randint(width, (128,)))] * (SAVES * BATCHES_BETWEEN + 1),
            optimizers=optimizer,
            max_duration="1ep",
            save_folder=None if contender == "torch.save" else folder,
            save_interval=f"{BATCHES_BETWEEN}ba",
            callbacks=[Stalls(), *([BackgroundSaving()] if contender == "background" else [])],
            progress_bar=False,
        )
        began = time.perf_counter()
        trainer.fit()
        seconds = time.perf_counter() - began
        megabytes = max(path.stat().st_size for path in Path(folder).glob("*.pt")) / 1e6
    return {"first stall": stalls[0], "later stall": statistics.median(stalls[1:]), "fit": seconds, "MB": megabytes}


if __name__ == "__main__":
    options = _harness.parse(_harness.parser(__doc__), measure)
    runs = _harness.in_turn(options, ["background", "foreground", "torch.save"])
    ratios = {
        f"{stall} in the background, over the foreground's": _harness.median(runs["background"], stall)
        / _harness.median(runs["foreground"], stall)
        for stall in ("first stall", "later stall")
    }
    _harness.report(options, runs, ratios)
