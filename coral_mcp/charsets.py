"""Detects the encoding of text. This is the only caller of the detector; to read bytes, use `guest.decoding`."""

import re
from functools import lru_cache

_WESTERN = "cp1252"
_ENCODINGS = (
    *("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp874", "cp1250", "cp1251", _WESTERN, "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "iso8859-2", "koi8-r"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
"""Those that editors and spreadsheets write. Short files would match DOS, Mac and mainframe code pages by chance."""

# A few rows fit several code pages, so the top of the ranking alone is often wrong. These limits come from trials on
# tables of 1 to 30 rows. The first two are shares of the top confidence.
_WESTERN_SHARE = 0.7
_RIVAL_SHARE = 0.5
_MIN_CONFIDENCE = 0.1
_NOT_WESTERN = re.compile(rb"(?!(.)\1\1)[\x80-\x9f\xa1-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80")
"""Another script, or UTF-8 among other bytes. Windows-1252 tops the ranking for these too, when nothing fits."""


@lru_cache(maxsize=64)
def detect(sample: bytes) -> tuple[str, ...]:
    """One encoding if it is clear, the likeliest few if it is not, and none if `sample` is not text."""
    import chardet  # Slow to import, and most commands read no user's file.

    ranking = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=_ENCODINGS, no_match_encoding=None
    )
    top = ranking[0]["confidence"]

    def decoded(share: float) -> dict[str, str]:
        names = [each["encoding"] for each in ranking if each["encoding"] and each["confidence"] >= share * top]
        return {name: sample.decode(name, "replace") for name in names}

    names = tuple(decoded(0))
    if len(names) > 1 and sample.decode(_WESTERN, "replace") in decoded(_WESTERN_SHARE).values():
        return names[:3] if _NOT_WESTERN.search(sample) else (_WESTERN,)
    is_clear = top >= _MIN_CONFIDENCE and len(set(decoded(_RIVAL_SHARE).values())) == 1
    return names[:1] if is_clear else names[:3]
