"""Plain columns, for text that comes from the cluster."""

from collections.abc import Sequence

from nomad_gpu.cli.agent_options import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Numbers go to the right."""
    cells = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [all(isinstance(cell, int) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            c.rjust(w) if n else c.ljust(w) for c, w, n in zip(row, widths, numeric, strict=True)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
