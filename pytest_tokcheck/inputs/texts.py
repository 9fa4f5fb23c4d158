"""Fixed texts. Short ones come first, because a finding shows the first that goes wrong."""

from collections.abc import Callable

ENGLISH = (
    "Hello world",
    "The quick brown fox jumps over the lazy dog.",
    "I'm sure they've said it's fine, but WE'LL see; don't you think?",
    "It costs $1,234.50, up 12% since 2023-04-05 (see page 7).",
    "Write to anna@example.org or see https://example.org/a/b?x=1&y=2#top",
    'She said: "Stop!" ... and then -- nothing.',
    "Internationalization notwithstanding, photosynthesis requires chlorophyll.",
)
LAYOUT = (
    "a  12",
    "a\n\n1. b",
    "One line.\nAnother line.\n\nA new paragraph.",
    "if x != y:\n    return [1, 2, 3]  # done\n",
    "def f(a_b, *args):\n\treturn {'k': a_b ** 2}\n",
    'for (int i = 0; i < n; ++i) {\n  printf("%d\\n", i);\n}',
    '{"name": "Ada", "tags": ["x", "y"], "id": 1234567890}',
    "# Title\n\n- **bold** and `code`\n- <b>HTML</b> &amp; | tables | ~ ^\n",
    "first\r\nsecond\r\n",
    "camelCaseName HTTPServer snake_case_name ../path/to/file.txt",
    "Is it so ? Yes , it is . We do n't know !",
)
WORLD = (
    "Größe, café, naïve, señor, Ångström",
    "“Quoted” — it’s €5 or £4",
    "Привет, как дела?",
    "你好世界。今天天气很好。",
    "こんにちは、世界。カタカナ",
    "안녕하세요 세계",
    "مرحبا بالعالم",
    "नमस्ते दुनिया",
    "สวัสดีชาวโลก",
    "Γειά σου κόσμε, שלום עולם, Tiếng Việt",
    "Nice 🦜 work 👍🏽🎉",
)
# Prose and code, as people write them: a fault here is a failure.
ORDINARY = (*ENGLISH, *LAYOUT, *WORLD)

RARE = (
    " Hello",
    "  two spaces",
    "trailing  ",
    " ",
    "\n",
    "\n\n\nthree lines down",
    "\ttab",
    " " * 40 + "deep",
    "a \n b \t c\r d",
    "no\xa0break\u3000wide\u2028line",
    "e\u0301 is é",
    "x² ½ ﬁ ｆｕｌｌ，wide… ™",
    "👩\u200d💻 🇯🇵 ❤\ufe0f",
    "zero\u200bwidth\u200d \ufeff\xad",
    "a\x00b\x04c\x1b[0m\x7f",
    "a\u2581b \ufffd",
    "𝐀𝐁 𠀀 \ue000",
    "1 12 123 1234 12345 123456 1234567 ٣٤٥",
    "!!!??? ======== --------",
    "a" * 130,
)
ALL = (*ORDINARY, *RARE)
# Split patterns name these endings. Only inside a longer word does it show in which cases they match.
CONTRACTIONS = tuple(
    f"it'{end} I'{end.upper()} x'{word} O'{word.title()} O'{word.upper()} x'{word.title().swapcase()}"
    for end, words in {
        "s": "some shea",
        "t": "the toole",
        "re": "read reilly",
        "ve": "very vega",
        "m": "more malley",
        "ll": "lloyd llama",
        "d": "data donnell",
    }.items()
    for word in words.split()
)


def shortened(text: str, goes_wrong: Callable[[str], object]) -> str:
    """Drop ever smaller parts of a text for as long as it still goes wrong."""
    size = max(1, len(text) // 2)
    while size:
        start = 0
        while start < len(text):
            candidate = text[:start] + text[start + size :]
            if candidate and goes_wrong(candidate):
                text = candidate
            else:
                start += size
        size //= 2
    return text
