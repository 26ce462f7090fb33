"""Threat models, row matching and the streaming recorder. Knows no attack library."""
