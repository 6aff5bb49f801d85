"""The side of transfer that touches GPU memory, and so needs PyTorch. Private."""
