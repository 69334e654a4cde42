"""Export of policies to ONNX and of episodes to Minari datasets."""
