"""Each pack's share of the cores.

Packs run at the same time, so they already fill the cores. If each of a small model's many short
ops is also split among all cores, the threads spend their time waking and waiting for each other.
"""

import os
from typing import Any

import tensorflow as tf

from dpads.federated.rounds import Rounds


def pack_trainer(rounds: Rounds) -> Any:
    """`rounds.graphs.train_pack` as the runtimes call it.

    The limit is no part of that graph, whose digest must not depend on the machine. Large models
    and convolutions go without, because it would cost them oneDNN's kernels.
    """
    graph = rounds.graphs.train_pack
    if not rounds.graphs.vectorized:
        return graph
    return _with_threads(graph, max((os.cpu_count() or 1) // rounds.pack_count, 1))


def _with_threads(graph: Any, threads: int) -> Any:
    """The concrete function `graph`, with at most so many threads for one op."""

    def limited(*arguments: Any) -> Any:
        first, *others = tf.nest.flatten(arguments)
        # A map over one element: this op can limit a function's threads, and a plain call cannot.
        mapped = tf.raw_ops.MapDefun(
            arguments=[first[None]],
            captured_inputs=[*others, *graph.captured_inputs],
            output_types=[output.dtype for output in graph.outputs],
            output_shapes=[output.shape for output in graph.outputs],
            f=graph,
            max_intra_op_parallelism=threads,
        )
        return tf.nest.pack_sequence_as(graph.structured_outputs, [each[0] for each in mapped])

    specs = graph.structured_input_signature[0]
    return tf.function(limited, autograph=False).get_concrete_function(*specs)
