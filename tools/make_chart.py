"""Draws docs/speed.svg from the first table of ratios in docs/benchmarks.md.

python3 tools/make_chart.py >docs/speed.svg
"""

import re
from pathlib import Path

LEFT, UNIT, ROW, TOP = 210, 120, 22, 36  # pixels; UNIT is a ratio of 1
ROW_PATTERN = (
    r"^\| ([^|]+) \| ((?:pp|tg)[^|]+) \|[^|]*\|[^|]*\| ([\d.]+) \| ([\d.]+) to ([\d.]+) \|$"
)


def main() -> None:
    page = Path("docs/benchmarks.md").read_text()
    section = page.split("## Against ik_llama.cpp")[1].split("\n## ")[0]
    rows = re.findall(ROW_PATTERN, section, re.MULTILINE)
    bottom, width = TOP + ROW * len(rows), LEFT + 4 * UNIT
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}"')
    print(' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>')
    print(
        f'<text x="{LEFT}" y="20">Times the speed of ik_llama.cpp, with the range of rounds</text>'
    )
    for i, (model, test, *figures) in enumerate(rows):
        y = TOP + ROW * i
        median, low, high = (round(UNIT * float(figure)) for figure in figures)
        colour = "#7aa6d6" if test.startswith("pp") else "#e8ad6b"
        print(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{model}: {test}</text>')
        print(f'<rect x="{LEFT}" y="{y}" width="{median}" height="17" fill="{colour}"/>')
        print(f'<path d="M{LEFT + low} {y + 8.5}H{LEFT + high}" stroke="#333"/>')
    print(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#000" stroke-dasharray="3"/>')
    for ratio in range(4):
        x = LEFT + UNIT * ratio
        print(f'<text x="{x}" y="{bottom + 14}" text-anchor="middle">{ratio}</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
