"""The PyTorch runner: checkpoints, the decoder and its CPU and CUDA backends. Private."""
