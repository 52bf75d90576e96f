"""Draw shifts.svg from the real layouts: `python docs/images/draw_shifts.py`."""

from pathlib import Path

from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import lay_out

SIDE, WINDOW, CELL = 8, 4, 16
COLOURS = ["#88ccee", "#cc6677", "#ddcc77", "#117733", "#332288", "#aa4499", "#44aa99", "#999933", "#882255"]


def colour(token: int) -> str:
    """By where the token started: one colour for each window of `pad`."""
    row, column = ((at + WINDOW // 2) // WINDOW for at in divmod(token, SIDE))
    return COLOURS[3 * row + column] if token < SIDE**2 else "#eeeeee"


def panel(shift: str, left: int) -> list[str]:
    geometry = {"map_size": (SIDE, SIDE), "window": (WINDOW, WINDOW)}
    layout = lay_out(BlockSpec(block="attention", width=1, heads=1, mlp_width=1, shift=shift, **geometry))
    across, pitch = round(len(layout.slots) ** 0.5), WINDOW * CELL + 10
    shapes = [f'<text x="{left}" y="22">{shift}: {len(layout.slots)} windows</text>']
    for window, (slots, regions) in enumerate(zip(layout.slots.tolist(), layout.regions.tolist(), strict=True)):
        groups: dict[int, list[tuple[int, int]]] = {}
        for place, (token, region) in enumerate(zip(slots, regions, strict=True)):
            x = left + window % across * pitch + place % WINDOW * CELL
            y = 36 + window // across * pitch + place // WINDOW * CELL
            shapes.append(
                f'<rect x="{x}" y="{y}" width="{CELL}" height="{CELL}" fill="{colour(token)}" stroke="#fff"/>'
            )
            if token < SIDE**2:
                groups.setdefault(region, []).append((x, y))
        for (x, y), (right, bottom) in ((min(cells), max(cells)) for cells in groups.values()):
            size = f'width="{right - x + CELL}" height="{bottom - y + CELL}"'
            shapes.append(f'<rect x="{x}" y="{y}" {size} fill="none" stroke="#000" stroke-width="2.5"/>')
    return shapes


if __name__ == "__main__":
    panels = {"none": 12, "pad": 186, "mask": 434, "cyclic": 608}
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="760" height="260" font-family="sans-serif" font-size="14">'
    shapes = [shape for shift, left in panels.items() for shape in panel(shift, left)]
    Path(__file__).with_name("shifts.svg").write_text(
        "".join([head, '<rect width="760" height="260" fill="#fff"/>', *shapes, "</svg>\n"])
    )
