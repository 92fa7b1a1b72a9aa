"""Guesses the code page of file names that are not UTF-8, as Windows writes them into zips.

A zip does not say which code page it uses, and most byte strings are valid in several. So each candidate
decodes the names, and gets the mean score of the characters outside ASCII. A character scores near 1 if it is
common in names in that code page. General detectors need far more text than a few names.

The guess goes only into `batchserver init` and error messages. It never decides a record's name.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

DOS = "cp437"
"""The code page that the zip format prescribes, and that American Windows uses."""

_NAMES_COMPARED = 500
_RARE = 0.2
# Every Korean name is also valid in GBK, so only the frequent syllables count as evidence.
_FREQUENT_HANGUL = frozenset(
    "가각간갈감갑강개객거건검것게겨격견결경계고곡곤골곰공과관광교구국군굴귀규그극근글금급기긴길김꽃끼나낙"
    "난날남내너네녀년노녹논농누눈느는늘능니다단달닭담당대더데도독돌동돼되두둥드들등디딸라락란람랑래량러런"
    "레려력련령로록론료루류르른를름리린림립마막만말망매머메면명모목무문물미민바박반발밤방배백버번범법베벽"
    "변별병보복본봄부북분불브블비빛사산살삼상새색생서석선설성세소속손송수숙순술숫스습승시식신실심아악안암"
    "압앙애야약양어억언얼엄업없에여역연열염영예오옥온옷와완왕외요용우운울웃원월위유육으은을음의이인일임입"
    "있자작잔잠장재저적전절점접정제조족존종주죽준중증지직진질집차착참창채책처천철첫청체초총최추축출충취치"
    "친침카캐커컴코콩크키타탁탄태터테토통투트특티파판패페편평포폴표품풍프플피필하학한할함합항해행향허험현"
    "형호혼홍화확환활황회효후훈흑희흰"
)

_Score = Callable[[str, str], float]
"""Scores a character, given the text of it together with its two neighbours."""


def _latin(character: str, around: str) -> float:
    """An accented letter usually stands beside a plain letter of the same word."""
    if not (character.isalpha() and "\xc0" <= character < "\u0250"):
        return 0
    before, after = around[0], around[2]
    if character.islower() and after.isupper():
        return _RARE
    has_plain_neighbour = any(each.isascii() and each.isalpha() for each in (before, after))
    return 0.95 if has_plain_neighbour and not (before.islower() and character.isupper()) else _RARE


def _cyrillic(character: str, around: str) -> float:
    if not "\u0410" <= character <= "\u044f" or any(each.isascii() and each.isalpha() for each in around):
        return 0
    if character.islower():
        return 0.92
    return _RARE if around[0].islower() else 0.7


def _by_code(encoding: str, ranges: list[tuple[int, int, float]], character: str, around: str) -> float:
    """The national standards put their common characters into one range of codes."""
    code = int.from_bytes(character.encode(encoding, "replace"), "big")
    if encoding == "gbk" and code & 0xFF < 0xA1:
        return 0  # This is GBK's extension for rare characters.
    return next((score for first, last, score in ranges if first <= code <= last), _RARE)


def _korean(character: str, around: str) -> float:
    if not "\uac00" <= character <= "\ud7a3":
        return _RARE
    return 1 if character in _FREQUENT_HANGUL else 0.6


# Of two candidates with the same score, the earlier one wins.
_CANDIDATES: dict[str, _Score] = {
    DOS: _latin,
    "gbk": partial(_by_code, "gbk", [(0xB0A1, 0xD7F9, 0.9), (0xA1A1, 0xA3FE, 0.6)]),
    "cp932": partial(_by_code, "cp932", [(0x829F, 0x8396, 1), (0x889F, 0x9872, 0.9), (0x8140, 0x829A, 0.7)]),
    "cp949": _korean,
    "cp950": partial(_by_code, "cp950", [(0xA440, 0xC67E, 0.88), (0xA140, 0xA3BF, 0.6)]),
    "cp866": _cyrillic,
    "cp850": _latin,
    "cp1252": _latin,
    "cp852": _latin,
    "cp1251": _cyrillic,
}


def guess_code_page(names: Iterable[bytes]) -> str:
    """Return Python's name for the most likely code page of these paths."""
    # Each distinct folder or file name counts once, so that one folder does not outweigh the others.
    pieces = dict.fromkeys(piece for name in names for piece in name.split(b"/") if not piece.isascii())
    compared = b"/".join(islice(pieces, _NAMES_COMPARED))

    def mean_score(encoding: str) -> float:
        try:
            text = f"/{compared.decode(encoding)}/"
        except UnicodeDecodeError:
            return -1
        score = _CANDIDATES[encoding]
        scores = [score(each, text[at - 1 : at + 2]) for at, each in enumerate(text) if not each.isascii()]
        return round(sum(scores) / max(1, len(scores)), 6)

    return max(_CANDIDATES, key=mean_score)
