"""Numbers with more than digits to them: signs of accountants, currencies, percentages, units."""

import re

CURRENCY = "[$€£¥￥₹₩₽₺₪₫₱฿₴]"  # As `kCurrencies` in csrc/features/values.cpp.
_MARK = f"(?:{CURRENCY}|[-+()% \u00a0\u202f\u2212\u2013])"
DRESS = f"^{_MARK}+|{_MARK}+$"
"""What the core takes off a number before it reads the digits. For `re`, and for Arrow too."""

_CODE = r"(?:[A-Z]{3} ?|[A-Z]{1,2}\$ ?|(?:kr|Rs|Fr)\.? ?|[<>~≈≤≥]=? ?)"
_UNIT = r"(?:[ \x{a0}]?[\pL°/²³.]{1,8}|\+)"
_DIGITS = r"\d(?:[\d.,' \x{a0}\x{202f}]*\d)?"
WITH_UNIT = f"^{_MARK}*{_CODE}?{_MARK}*{_DIGITS}{_UNIT}?{_MARK}*$"
"""For Arrow: a number, perhaps with what the core does not read, as in `USD 5`, `5 kg` or `<5`."""

_DRESS = re.compile(DRESS)


def undressed(cell: str) -> str:
    """`-$1,5` and `(1,5)` give `-1,5` and `1,5`: only a leading minus is kept."""
    return "-" * cell.startswith("-") + _DRESS.sub("", cell)
