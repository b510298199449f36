"""Seeded text in many scripts, with the spacing and punctuation on which tokenizers differ."""

import random

_FRAGMENTS = [
    *"The quick fox's HTTPServer camelCase DON'T they'll naïve Straße ǅ İ résumé".split(),  # noqa: SIM905
    *"Привет мир Ελληνικά مرحبا שלום नमस्ते ไทย 漢字 𠀋𩸽 かなカナ 한글 tiếng".split(),  # noqa: SIM905
    *"👩‍🔬 🇸🇪 🦙 ½ ² ﬁ Ａ ٣ 1 12 1234567 3.14 ... !!! ?! — « » ' \" / // {} () <> _ # $ ` ▁ �".split(),  # noqa: SIM905
    *(" ", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028"),
    *("e\u0301", "\u1112\u1161\u11ab", "\ufeff", "\x00", "\x7f", "\u200b"),
]


def generate_mixed_texts(count, seed=0, extra=()):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.05:
            return chr(rng.choice([rng.randrange(0x20, 0x250), rng.randrange(0x4E00, 0x9FA5)]))
        return rng.choice(extra if extra and rng.random() < 0.3 else _FRAGMENTS)

    return ["", *("".join(fragment() for _ in range(rng.randint(1, 24))) for _ in range(count))]
