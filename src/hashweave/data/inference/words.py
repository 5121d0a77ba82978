"""What a column's name says of its values."""

import re
from typing import Literal

Hint = Literal["id", "entity", "number", "time"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_ENDINGS = _words("id key code hash zip zipcode postcode sku uuid guid isbn ean upc asin token ip")
# Numbered things, and kinds of things.
_ENTITIES = _words(
    "user customer client member account visitor cookie person player patient student employee driver buyer "
    "seller vendor supplier merchant owner author artist item product article movie film book song track "
    "video ad advertiser campaign creative publisher placement site domain app page query device model os "
    "browser store shop branch hotel brand category class type kind group segment cluster genre tag topic "
    "channel country region state city district department session order invoice transaction request "
    "status language version rep agent manager"
)
_QUANTITIES = _words(
    "count cnt num qty quantity amount total sum mean avg average min max price cost fee revenue sales value "
    "balance income salary spend budget discount age size length len width height depth weight distance "
    "duration dwell seconds minutes hours days weeks months years times clicks views visits impressions "
    "purchases score rating rank position pos level rate ratio percent pct bytes ms temperature frequency"
)
_TIMES = _words("time timestamp ts date datetime epoch created updated")
_VECTORS = _words("embedding emb vector vec price cost amount rating score weight duration count quantitie")
_NUMBERED = _words("no nr number num idx index")
_KNOWN = _ID_ENDINGS | _ENTITIES | _QUANTITIES | _TIMES | _NUMBERED
_DATED_THINGS = _words(
    "user customer client member account item product article movie game ad campaign dob end"
)
_OTHER_DATES = re.compile(
    r"birth|born|sign.?up|regist|join|install|releas|launch|publish|found|since|first|last|prev|next|expir|due"
    r"|deadline|deliver|ship|check.?(in|out)"
)
_ENGLISH_IN_ID = _words("paid valid bid grid void aid liquid solid rapid hybrid humid acid fluid android")
UNNAMED = re.compile(r"unnamed:? \d+", re.IGNORECASE)


def _split(word: str) -> list[str]:
    """Split a word that is two known ones. Case must not matter, so itemCount is split as itemcount is."""
    for at in range(2, len(word) - 1):
        if word not in _KNOWN and word[:at] in _KNOWN and word[at:] in _KNOWN:
            return [word[:at], word[at:]]
    return [word]


def _words_of(name: str) -> list[str]:
    return [part for word in re.findall(r"[^\W\d_]+", name.casefold()) for part in _split(word)]


def mentions_a_time(name: str) -> bool:
    return not (_TIMES | {"unix", "at", "hour"}).isdisjoint(_words_of(name))


def names_numbers(name: str) -> bool:
    """Tell whether a list's name is that of a vector, or of quantities."""
    return any(word.removesuffix("s") in _VECTORS for word in _words_of(name)[-1:])


def may_date_the_row(name: str) -> bool:
    """Tell whether a date of this name could be when the row happened, as a birthday cannot."""
    return not _OTHER_DATES.search(name.casefold()) and _DATED_THINGS.isdisjoint(_words_of(name))


def is_of_an_edit(name: str) -> bool:
    return re.search("updated|modified", name.casefold()) is not None


def hint_of(name: str) -> Hint | None:
    words = _words_of(name)
    if not words:
        return None
    last = words[-1]
    if last in _ID_ENDINGS or last == "ids":
        return "id"
    if last.endswith("id") and not last.endswith(tuple(_ENGLISH_IN_ID)):  # lipid, as well as gameid
        return "entity"
    if last in _TIMES or (last == "at" and len(words) > 1):
        return "time"
    if words[0] in ("num", "n", "nb", "count", "total") and len(words) > 1:
        return "number"
    if words[0] == "id" or ("id" in words and not _QUANTITIES.intersection(words[words.index("id") :])):
        return "id"
    if last in _NUMBERED and words[1:] and words[-2] in _ENTITIES:
        return "entity"
    if last in _ENTITIES and not {"per", "by", "since", "on", "in", "of"}.intersection(words):
        return "entity"
    return "number" if _QUANTITIES.intersection(words) else None
