"""Our connector inside vLLM. It needs only NumPy, msgspec and PyTorch, which vLLM has. Private.

Only `beside_store`, `connector`, `contract`, `metrics`, `releases` and `waking` import vLLM.
"""
