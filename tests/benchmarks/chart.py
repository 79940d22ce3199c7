"""The ratios to the peers, as a bar chart in SVG."""

from html import escape

COLOURS = {"sqlite": "#2b6cb0", "journal": "#dd6b20"}
LEFT, WIDTH, BAR = 250, 400, 14


def draw(ratios):
    scale = WIDTH / max(ratio for row in ratios.values() for ratio in row.values())
    parts, y = [], 34
    for title, row in ratios.items():
        parts.append(_text(LEFT - 8, y + BAR * len(row) / 2 + 4, title, anchor="end"))
        for store, ratio in row.items():
            parts.append(_bar(LEFT, y, ratio * scale, COLOURS[store]))
            parts.append(
                _text(
                    LEFT + max(ratio, 1) * scale + 5, y + 11, f"{ratio:.1f}\N{MULTIPLICATION SIGN}"
                )
            )
            y += BAR
        y += 10
    peer = LEFT + scale
    parts.append(f'<path d="M{peer:.1f} 26V{y}" stroke="#333" stroke-dasharray="3"/>')
    parts.append(_text(peer, 20, "peer", anchor="middle"))
    for place, (store, colour) in enumerate(COLOURS.items()):
        x = LEFT + 150 + 110 * place
        parts += [_bar(x, 9, BAR, colour), _text(x + BAR + 5, 20, store)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 50} {y}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x, y, text, anchor="start"):
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
