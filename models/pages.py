"""Pictures of printed pages, for the demo and for trying OCR."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

_TITLES = ("Harbour Notes", "The Orchard Year", "A Guide to Night Trains", "Weather Report")
_SENTENCES = (
    "The morning ferry leaves at 7:45 and reaches the island before nine.",
    "Apples ripen in late September, when the nights turn cold.",
    "A ticket costs 18.50 and includes one bicycle.",
    "Light rain will spread from the west during the afternoon.",
    "Sleeping cars are at the front of the train, behind the engine.",
    "The lighthouse was built in 1872 and still guides the boats home.",
    "Prune young trees in winter, and water them well in their first summer.",
)
_MARGIN = 40


def page(number: int, width: int = 640, height: int = 480) -> Image.Image:
    """A title and as many paragraphs as fit. Each number gives another text and type size."""
    image = Image.new("RGB", (width, height), "ivory")
    draw, size = ImageDraw.Draw(image), 20 + 2 * (number % 4)
    title_font, font = ImageFont.load_default(2 * size), ImageFont.load_default(size)
    draw.text((_MARGIN, _MARGIN), _TITLES[number % len(_TITLES)], "navy", title_font)
    letters_per_line = 2 * (width - 2 * _MARGIN) // size
    top, sentence = _MARGIN + 4 * size, number
    while True:
        paragraph = " ".join(_SENTENCES[(sentence + i) % len(_SENTENCES)] for i in range(2))
        for line in textwrap.wrap(paragraph, letters_per_line):
            if top + size > height - _MARGIN:
                return image
            draw.text((_MARGIN, top), line, "black", font)
            top += 7 * size // 4
        top, sentence = top + size, sentence + 2
