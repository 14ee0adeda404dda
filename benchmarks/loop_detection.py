"""Counts how often non-repetitive text, truncated at a random position, is reported as a loop.

The texts are files of Python and of the development dependencies. The detector was tuned on the files at even
indexes, so only those at odd indexes are used. Run: python -m benchmarks.loop_detection
"""

import random
import re
import sysconfig
from pathlib import Path

from benchmarks.timing import print_header, print_row
from otel_stopreason._protocol.output_analysis.repetition import ends_in_loop

SAMPLE_COUNT = 2500
MAX_FILE_COUNT = 150
SITE_PACKAGES_DIRECTORY = Path(sysconfig.get_paths()["purelib"])
LANGUAGES = ("ru", "zh_Hans", "ja", "ko", "ar", "el", "he", "hi", "th", "uk")
CORPUS_GLOBS = {
    "Python and JavaScript": ["django/**/*.py", "django/**/*.js"],
    "Prose, lists and tables": ["*.dist-info/METADATA", "*.dist-info/licenses/LICENSE*"],
    "JSON": ["botocore/data/*/*/examples-1.json", "botocore/data/*/*/paginators-1.json", "litellm/*.json"],
    "Non-Latin scripts": [f"django/**/{language}/LC_MESSAGES/django.po" for language in LANGUAGES],
}
TRANSLATION_PATTERN = re.compile(r'(?m)^msgstr(?:\[0\])? ((?:".*"\n)+)')


def read_text(path):
    text = path.read_text(encoding="utf-8", errors="replace")
    return "".join(TRANSLATION_PATTERN.findall(text)).replace('"', "") if path.suffix == ".po" else text


def count_false_positives(rng, patterns):
    paths = sorted(path for pattern in patterns for path in SITE_PACKAGES_DIRECTORY.glob(pattern))[1::2]
    texts = [read_text(path) for path in rng.sample(paths, min(len(paths), MAX_FILE_COUNT))]
    long_texts, false_positive_count = [text for text in texts if len(text) > 1500], 0
    for text in rng.choices(long_texts, k=SAMPLE_COUNT):
        end_index = rng.randrange(400, len(text))
        false_positive_count += ends_in_loop(
            text[max(0, end_index - rng.choice([400, 1000, 4096, 4096])) : end_index]
        )
    return false_positive_count


if __name__ == "__main__":
    print_header("Text", "Samples", "Reported as a loop")
    for name, patterns in CORPUS_GLOBS.items():
        print_row(name, SAMPLE_COUNT, count_false_positives(random.Random(name), patterns))
