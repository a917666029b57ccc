"""Ad models as ONNX graphs of standard operators. Only towers need TensorFlow to be written."""
