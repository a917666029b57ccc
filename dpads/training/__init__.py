"""Central training: per-example clipping, the two phases, and Hybrid."""
