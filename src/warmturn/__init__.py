"""KV-cache-centric serving for agent workloads.

The command line, the HTTP routes and the file formats are the public interface. Of the Python names, only
those in `__all__` here are public: every subpackage is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
