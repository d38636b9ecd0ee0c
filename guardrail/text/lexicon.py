"""The closed word classes of English, German, Russian, Chinese and Japanese.

Other languages are compared word by word, without these. Entries are in normalised spelling.
"""

from guardrail.text.words import normalise


def _listed(text: str) -> frozenset[str]:
    return frozenset(map(normalise, text.split()))


YES = _listed(
    "yes yeah yep true correct ja richtig да верно 是 是的 对 对的 對 有 会 能 可以 はい ええ"
)
NO = _listed(
    "no nope false incorrect nein falsch нет неверно 否 不 不是 不对 没有 不会 不能 いいえ いや"
)

NEGATIONS = _listed("""
    not no never cannot neither nor none nobody nothing
    nicht kein keine keinen keinem keiner keines nie niemals niemand nichts
    не нет ни никогда нельзя 不 没 沒
""")
JAPANESE_NEGATIONS = ("ない", "ません", "なかっ", "なく")

OR = _listed("or oder или либо 还是 還是 或 か それとも または")
AND = _listed("and und и 和 与 跟 と")
# "Between X and Y, which ...?" offers a choice without an "or".
CHOOSING = _listed("between zwischen 哪 どちら どっち")
CONJUNCTIONS = _listed("""
    and but because although though while whereas however since
    und aber sondern weil denn obwohl и но а потому хотя 但 而
""")
COPULAS = _listed("is was ist")

FUNCTION_WORDS = (
    OR
    | AND
    | CONJUNCTIONS
    | _listed("""
    a an the this that these those there here it its he she his her him they their them we our
    you your i me my who whom whose which what when where why how
    is are was were be been being am do does did has have had having will would shall should can
    could might must of in on at to for from by with as into onto about between during through
    than then so such also too very just indeed actually really certainly definitely currently
    if whether any some each other answer option choice called named known located according based
    der die das den dem des ein eine einen einem einer eines er sie es ich wir ihr sein seine ihre
    ist sind war waren wird werden wurde wurden hat haben hatte kann im am an auf aus bei mit nach
    von vom zu zum zur für als wie wer wo wann welche welcher welches dass sich auch
    antwort lautet heißt
    в во на с со к у о об от до из за по для это этот эта он она оно они его её их я мы вы
    был была было были есть является что кто где когда как какой какая ли же бы также ответ вариант
    的 是 了 在 于 於 为 為 有 由 被 吗 嗎 呢 吧 这 這 那 它 他 她 我 你 个 個 也 就 很 谁 哪 什 么
    """)
)

MONTHS = _listed("""
    january february march april may june july august september october november december
    januar februar märz mai juni juli oktober dezember
    января февраля марта апреля мая июня июля августа сентября октября ноября декабря
""")
_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty",
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth",
    "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "ноль один два три четыре пять шесть семь восемь девять десять одиннадцать двенадцать",
    "零 一 二 三 四 五 六 七 八 九 十",
)
NUMBER_WORDS = {
    normalise(word): str(value) for row in _COUNTING for value, word in enumerate(row.split())
} | {
    word: word
    for word in _listed("""
    thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion
    true false null
    """)
}
