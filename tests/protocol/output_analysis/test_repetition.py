"""Tests loop detection on generated loops and on non-repetitive outputs truncated at random positions."""

import json
import random

import pytest

from otel_stopreason._protocol.output_analysis.repetition import ends_in_loop

SAMPLE_COUNT = 200
LATIN_ALPHABET, CYRILLIC_ALPHABET = "abcdefghilmnoprstu", "".join(map(chr, range(0x430, 0x450)))
HAN_ALPHABET = "".join(map(chr, range(0x4E00, 0x5000)))


def generate_word(generator, alphabet=LATIN_ALPHABET):
    return "".join(generator.choices(alphabet, k=generator.randint(2, 8)))


def generate_sentence(generator, alphabet=LATIN_ALPHABET):
    words = [generate_word(generator, alphabet) for _ in range(generator.randint(4, 14))]
    return "".join(words) + "\u3002" if alphabet == HAN_ALPHABET else " ".join(words).capitalize() + ". "


def generate_prose(generator, alphabet=LATIN_ALPHABET, sentence_count=40):
    return "".join(generate_sentence(generator, alphabet) for _ in range(sentence_count))


def generate_records(generator, indent, constant_length):
    constant_fields = {"status": "active", "description": generate_prose(generator)[:constant_length]}
    return json.dumps([{"id": index, **constant_fields} for index in range(80)], indent=indent)


def generate_list(sentences):
    return "".join(f"{number}. {sentence}\n" for number, sentence in enumerate(sentences, 1))


def generate_song(generator):
    chorus = generate_prose(generator, sentence_count=4).replace(". ", "\n")
    return "".join(f"{generate_prose(generator, sentence_count=4)}\n\n{chorus}\n" for _ in range(2))


ORDINARY_OUTPUTS = {
    "prose": generate_prose,
    "cyrillic": lambda generator: generate_prose(generator, CYRILLIC_ALPHABET),
    "han": lambda generator: generate_prose(generator, HAN_ALPHABET),
    "numbered list": lambda generator: generate_list(generate_sentence(generator) for _ in range(40)),
    "numbered items": lambda _: generate_list(f"Item number {number}" for number in range(1, 99)),
    "records that differ in id": lambda generator: generate_records(generator, None, 10),
    "long records that differ in id": lambda generator: generate_records(generator, 2, 500),
    "table": lambda generator: "".join(
        f"| {year} | Widgets | {generator.randrange(100)}% | shipped |\n" for year in range(1900, 2000)
    ),
    "csv": lambda generator: "".join(f"sensor,{generator.random():.2f},ok\n" for _ in range(200)),
    "counting": lambda _: ", ".join(map(str, range(900))),
    "multiplication": lambda _: "".join(
        f"{multiplicand} x {multiplier} = {multiplicand * multiplier}\n"
        for multiplicand in range(1, 13)
        for multiplier in range(1, 13)
    ),
    "code": lambda generator: "".join(
        f"    @property\n    def {name}(self):\n        return self._{name}\n\n"
        for name in (generate_word(generator) + "_id" for _ in range(40))
    ),
    "rules and padding": lambda generator: "".join(
        f"{'-' * 120}\n{generate_sentence(generator):<160}|\n" for _ in range(9)
    ),
    "song with a chorus": generate_song,
}
LOOPING_OUTPUTS = {
    "word": lambda generator: f"{generate_word(generator)} " * 700,
    "sentence": lambda generator: generate_sentence(generator) * 120,
    "cyrillic sentence": lambda generator: generate_sentence(generator, CYRILLIC_ALPHABET) * 120,
    "han sentence": lambda generator: generate_sentence(generator, HAN_ALPHABET) * 200,
    "paragraph": lambda generator: generate_prose(generator, sentence_count=8) * 12,
    "list item": lambda generator: generate_list([generate_sentence(generator)] * 99),
    "sentences in random order": lambda generator: "".join(
        generator.choices([generate_sentence(generator) for _ in range(3)], k=120)
    ),
    "record": lambda generator: json.dumps([{"name": generate_word(generator), "age": 30}] * 99, indent=2),
    "growing key": lambda _: "".join(f'"rate{"_min" * count}": 1,\n' for count in range(40)),
    "whitespace": lambda _: " \n" * 1200,
}


@pytest.mark.parametrize("name", ORDINARY_OUTPUTS)
def test_ends_in_loop_ordinary_output_is_false(name):
    random_generator = random.Random(name)
    texts = [ORDINARY_OUTPUTS[name](random_generator) for _ in range(10)] * (SAMPLE_COUNT // 10)
    text_prefixes = [text[: random_generator.randrange(len(text))] for text in texts]
    assert [text_prefix[-300:] for text_prefix in text_prefixes if ends_in_loop(text_prefix)] == []


@pytest.mark.parametrize("name", LOOPING_OUTPUTS)
def test_ends_in_loop_loop_after_prose_is_true(name):
    random_generator = random.Random(name)
    text_prefixes = [
        generate_prose(random_generator, sentence_count=5)
        + LOOPING_OUTPUTS[name](random_generator)[: random_generator.randrange(1500, 2000)]
        for _ in range(SAMPLE_COUNT // 4)
    ]
    assert sum(map(ends_in_loop, text_prefixes)) >= 0.95 * len(text_prefixes)


def test_ends_in_loop_finished_loop_is_false():
    random_generator = random.Random(0)
    assert not ends_in_loop(
        generate_sentence(random_generator) * 20 + generate_prose(random_generator, sentence_count=5)
    )


@pytest.mark.parametrize("tail", ["", "a", "\n", "\ud800", "Yes. Yes. Yes."])
def test_ends_in_loop_short_text_is_false(tail):
    assert not ends_in_loop(tail)


def test_ends_in_loop_new_word_in_structured_window_is_false():
    """The new word is the first word of the structured window, and precedes the prose window."""
    first_row, second_row = "cat cat dog green dog cat | ", "cat blue red green red blue | "
    rows = [first_row, second_row, f"fox {second_row}"]
    assert not ends_in_loop("".join(rows[int(index)] for index in "01011011112001201102112"))
