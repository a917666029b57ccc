"""Every private or version-bound call into TensorFlow, Keras, TF Privacy and TFF.

dpads runs on TensorFlow 2.14 with its own Keras 2, and on newer releases with tf-keras and Keras 3.
A new release of one of these libraries should need changes here alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside the block, a method of `owner`, which may be a class, is `value`."""
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
