"""Formats the benchmarks' results as Markdown tables."""


def format_row(*cells: object) -> str:
    """Return one table row, without a newline."""
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*titles: str) -> str:
    """Return a blank line, the row of column `titles` and the delimiter row."""
    return f"\n{format_row(*titles)}\n|{'---|' * len(titles)}"


def print_row(*cells: object) -> None:
    """Print one table row and flush it, so that a long benchmark shows its partial results."""
    print(format_row(*cells), flush=True)


def print_header(*titles: str) -> None:
    """Start a table with the column `titles`."""
    print(format_header(*titles), flush=True)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` in percent with one decimal and no unit, or an empty string for None."""
    return "" if fraction is None else f"{100 * fraction:.1f}"


def format_milliseconds(duration_s: float, decimals: int = 0) -> str:
    """Return `duration_s` in milliseconds, with the unit."""
    return f"{1000 * duration_s:.{decimals}f} ms"
