"""Counts the memory that adversarial examples may still take. This module needs no torch."""

from dataclasses import dataclass

# This holds the examples of all 10,000 MNIST digits, or of 2,700 images of CIFAR-10.
SESSION_BYTES = 2**25


@dataclass
class Allowance:
    """So many `bytes` are left."""

    bytes: int = SESSION_BYTES

    def take(self, size: int) -> bool:
        """Use up this many bytes and return True, or return False if fewer are left."""
        if size > self.bytes:
            return False
        self.bytes -= size
        return True
