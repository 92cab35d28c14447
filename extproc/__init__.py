"""saltgate. Every module here is private: docs/reference.md lists the public interface."""

__version__ = "0.3.0"
