"""How a paper spells the name of each attack library, such as "ART" for "art".

A report stores only a library's short name. The title belongs to the library's `Integration`,
which this layer cannot import. So the package's `__init__`, which Python runs before any other
module of ours, hands the titles down to `register_title`.
"""

_titles: dict[str, str] = {}


def register_title(library: str, title: str) -> None:
    """Note the title of the library that reports know by this short name."""
    _titles[library] = title


def title_of(library: str) -> str:
    """Return the library's title, or its short name if it has none."""
    return _titles.get(library) or library
