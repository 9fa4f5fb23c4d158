"""The parts that random texts are made of."""

SPACES = (" ", "\n", "\t", "  ", "\n\n", "\r\n", "    ", "\r", "\xa0", "\u3000", "\u2009", "\u2028", "\x85", "\x0c")
WORDS = ("a", "I", "the", "Hello", "don't", "1", "12", "2024", "3.14", ".", ",", "!=", "()", "_", '"', "\\", "&")
EMOJI = ("🦜", "👍🏽", "🇯🇵", "👩\u200d💻", "👨\u200d👩\u200d👧", "1\ufe0f\u20e3", "❤\ufe0f", "🏳\ufe0f\u200d🌈")
MARKED = ("é", "e\u0301", "a\u0323\u0308", "Å", "ß", "İ", "ﬁ", "½", "한", "\u1112\u1161\u11ab", "क्षि", "น้ำ")
CONTROLS = ("\x00", "\x04", "\x1b", "\x7f", "\xad", "\u200b", "\u200d", "\u202e", "\ufeff", "\ufffd", "\u2581")
# The first code point and the size of some blocks: Latin, Greek, Cyrillic, Hebrew, Arabic, Indic, Thai, marks,
# symbols, kana, Han, Hangul, mathematical letters, emoji, rare Han and private use.
BLOCKS = (
    (0x21, 94), (0xC0, 192), (0x3B1, 25), (0x410, 64), (0x5D0, 27), (0x627, 20), (0x905, 73), (0xE01, 58), (0x300, 112),
    (0x2190, 256), (0x3041, 86), (0x4E00, 256), (0xAC00, 256), (0x1D400, 52), (0x1F600, 80), (0x20000, 64), (0xE000, 8),
)  # fmt: skip
