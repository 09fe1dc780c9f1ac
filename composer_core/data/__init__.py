"""The data layer: the order of the samples, each rank's share of them, seeking, and worker processes."""
