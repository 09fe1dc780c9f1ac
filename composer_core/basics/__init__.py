"""The lowest layer: time, batches, targets, devices, processes and finding plugins. It knows nothing of a run."""
