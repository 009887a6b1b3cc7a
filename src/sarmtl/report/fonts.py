"""Font fallbacks for user-supplied figure text whose glyphs the default font lacks."""

from functools import cache

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text


@cache
def _find_font_family(character: str) -> str | None:
    """Return a font family that has `character`, preferring the default, or None if none has."""
    default_path = font_manager.findfont(font_manager.FontProperties())
    installed_paths = sorted(entry.fname for entry in font_manager.fontManager.ttflist)
    for path in [default_path, *installed_paths]:
        font = font_manager.get_font(path)
        # The Last Resort font has only placeholder glyphs.
        if font.get_char_index(ord(character)) and "LastResort" not in path:
            return str(font.family_name)
    return None


def _escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has with its code point, as `<U+XXXX>`."""
    characters = []
    for character in text:
        if character.isascii() or _find_font_family(character):
            characters.append(character)
        else:
            characters.append(f"<U+{ord(character):X}>")
    return "".join(characters)


def apply_font_fallbacks(figure: Figure) -> None:
    """Add the fallback fonts that each text in `figure` needs, in place.

    A character that no installed font has is replaced with its Unicode code point.
    """
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    for text in texts:
        families = filter(None, map(_find_font_family, text.get_text()))
        text.set_fontfamily([*rcParams["font.family"], *dict.fromkeys(families)])
    if all(_escape_missing_glyphs(text.get_text()) == text.get_text() for text in texts):
        return

    # An axis regenerates its tick labels on every draw, so `set_text` would not persist on them.
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            labels = axis.get_ticklabels()
            if any(label in texts for label in labels):
                axis.set_ticklabels([_escape_missing_glyphs(label.get_text()) for label in labels])
    for text in texts:
        text.set_text(_escape_missing_glyphs(text.get_text()))
