"""Hand-written attacks. No library describes them, so everything is read off what they do."""
