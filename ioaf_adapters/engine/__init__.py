"""What `repair`, `search` and the checks attack with. It needs no attack library."""
