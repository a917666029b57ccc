"""Layers of a user's own, for either version of Keras."""


def own(keras, function, *shapes, trainable=True):
    """A layer that computes `function(x, *weights)`, with weights of these shapes."""

    class Own(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.own = [
                self.add_weight(name=f"w{n}", shape=shape, initializer="ones", trainable=trainable)
                for n, shape in enumerate(shapes)
            ]

        def call(self, x):
            return function(x, *self.own)

    return Own()
