"""saltgate. Every module here is private: docs/reference.md lists the public interface."""
