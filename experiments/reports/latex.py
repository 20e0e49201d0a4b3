"""Escaping of text for LaTeX, so that Latin and Greek names compile with no package."""

import re
import unicodedata

from ..console import escape_control_characters

LATEX_HEADER = (
    "% Latin and Greek text needs no package. For another script, use LuaLaTeX or XeLaTeX\n"
    "% with a font that has it: \\usepackage{fontspec}\\setmainfont{FONT}\n"
)
GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi "
    "Omega"
)
GREEK_LETTERS = zip("αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", GREEK_NAMES.split(), strict=True)
ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "−": "$-$",
    "ο": "$o$",
    "ħ": r"$\hbar$",
    "Ħ": r"\rlap{--}H",
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[*`"},  # They would extend a command.
    **{character: "\\" + character for character in "&%$#_{}"},
    **{letter: f"$\\{name}$" for letter, name in GREEK_LETTERS},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧʻ", "ABEZHIKMNOPTX‘", strict=True)),  # They share a glyph.
    # LaTeX's default font encoding lacks these.
    **{c: rf"{{\fontencoding{{T1}}\selectfont {c}}}" for c in "ĄąĘęĮįŲųǪǫÐðÞþĐđŊŋ«»„"},
}
# A math accent fits any box, so it can top a Greek letter or another accent.
MATH_ACCENTS = zip(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c",
    ("grave", "acute", "hat", "tilde", "bar", "breve", "dot", "ddot", "mathring", "check"),
    strict=True,
)
ACCENTS = {  # The template of each combining mark.
    **{mark: rf"$\{name}{{\mbox{{%s}}}}$" for mark, name in MATH_ACCENTS},
    "\u0309": r"\shortstack{\tiny ?\\[-.7ex]%s}",  # Hook above.
    "\u031b": r"%s\kern-.12em'",  # Horn.
    "\u0323": r"\d{%s}",
    "\u0326": r"\textcommabelow{%s}",
    "\u0327": r"\c{%s}",
    "\u0331": r"\b{%s}",
}
LAST_BUILT_IN_LETTER = "\u017f"  # LaTeX composes the letters up to the end of Latin Extended-A.


def escape_latex(text: str, max_word_length: int | None = None) -> str:
    """Escape `text` so that LaTeX typesets it literally.

    Args:
        text: Any text. Letters that are neither Latin nor Greek are left as they are.
        max_word_length: The number of letters after which a word may break; None for no breaks.
    """
    pieces = []
    word_length = 0
    for letter in re.findall(".[\u0300-\u036f]*", escape_control_characters(text)):
        word_length = 0 if letter.isspace() else word_length + 1
        if max_word_length and word_length > max_word_length:
            pieces.append(r"\penalty500{}")  # TeX then prefers to break at a space.
        pieces.append(_escape_letter(letter))
    return "".join(pieces)


def _escape_letter(letter: str) -> str:
    """Return the LaTeX for one character with its combining marks."""
    letter = unicodedata.normalize("NFC", letter)
    if letter in ESCAPES or max(letter) <= LAST_BUILT_IN_LETTER:
        return ESCAPES.get(letter, letter)
    decomposed = unicodedata.normalize("NFD", letter)
    base, mark = decomposed[:-1], decomposed[-1]
    if base and mark in ACCENTS and "CYRILLIC" not in unicodedata.name(base[0], ""):
        return ACCENTS[mark] % _escape_letter(base)
    return letter
