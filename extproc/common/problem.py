"""What stops a command."""


class Problem(Exception):
    """Something the operator must fix. The message is one line that names the cause and holds no secret."""
