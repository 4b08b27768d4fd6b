"""Random ids, which are passed in so that a test can replay any run."""

import secrets


class Ids:
    """Ids that no other execution draws. They ignore `random.seed`, which users' code may call."""

    def draw(self) -> str:
        """Sixteen hexadecimal digits."""
        return secrets.token_hex(8)
