#!/usr/bin/env python3
"""Regenerate the demo corpus: sentences from a small grammar, synthesised by espeak-ng.

It needs the programs espeak-ng and opusenc. Opus fits ten times as much speech as FLAC would.
"""

import argparse
import io
import random
import re
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile

from fltop.files.text import write_text
from fltop.runtime.process import run_script
from fltop.transcription.audio import resample_array

# Homophones (knight and night, sea and see) can only be resolved by the language model.
GRAMMAR = {
    "sentence": "<person> <carried> <thing> <place>, <time> <person> <went> <place>, "
    "<person> <said> that <thing> was <quality>, <time> <animal> <rested> <place>, "
    "<person> will <carry> <things> <place>, did <person> <carry> <thing> <time>, "
    "there were <things> <place>, <person> could not see <animal> <place>, "
    "when <weather> <person> <went> <place>, please <carry> <things> for <person>, "
    "<weather> and <animal> <rested> <place>, <person> ate <food> <time>, "
    "nobody knew why <person> <carried> <things>, <person> asked for <food> and <food>",
    "person": "the <trade>, the <age> <trade>, <whose> <relative>, <whose> <age> <relative>",
    "trade": "baker, sailor, doctor, farmer, teacher, painter, miller, captain, weaver, knight, "
    "shepherd, hunter, judge, fisherman, gardener, merchant, nurse, soldier, tailor, queen, king, "
    "cook, driver, singer, dancer, lawyer, builder, butcher, barber, pilot, potter, printer, "
    "student, stranger, traveler, carpenter, poet, clerk, prince, guard, mayor",
    "relative": "brother, sister, mother, father, uncle, cousin, daughter, son, friend, neighbor, "
    "aunt, nephew, niece, grandmother, grandfather, partner, guest",
    "whose": "my, your, her, his, our, their",
    "age": "young, old, tired, clever, quiet, happy, busy, gentle, proud, hungry, brave, careful, "
    "cheerful, lazy, lonely, nervous, polite, sleepy, tall, thirsty, wise, angry, honest, patient",
    "carried": "carried, found, left, dropped, bought, sold, painted, washed, mended, hid, "
    "borrowed, opened, watched, counted, packed, lost, cleaned, covered, dragged, filled, hung, "
    "kept, locked, moved, ordered, polished, pulled, pushed, repaired, returned, stole, took, "
    "weighed, wrapped",
    "carry": "carry, find, leave, drop, buy, sell, paint, wash, mend, hide, borrow, open, pack, "
    "bring, clean, cover, count, drag, fill, hang, keep, lock, move, order, polish, pull, push, "
    "repair, return, take, weigh, wrap",
    "went": "walked, waited, sang, worked, stood, danced, rode, slept, laughed, stopped, played, "
    "sat, talked, shouted, whistled, smiled, hurried, lived, listened, arrived, stayed",
    "said": "said, thought, wrote, heard, believed, noticed, remembered, knew, explained, "
    "whispered, guessed, feared, hoped, forgot",
    "rested": "rested, jumped, slept, waited, played, hid, stood, wandered, barked, crawled, "
    "drank, ran, swam",
    "thing": "the <object>, a <colour> <object>, the <quality> <object>, <whose> <object>",
    "things": "<number> <object>s, <number> <colour> <object>s, some <quality> <object>s",
    "object": "basket, letter, candle, ladder, blanket, bottle, hammer, wagon, mirror, barrel, "
    "flower, book, coat, rope, key, chair, clock, boat, map, ring, sail, lantern, jacket, wheel, "
    "bucket, pillow, carpet, spoon, kettle, shovel, saddle, ribbon, button, needle, pencil, "
    "picture, table, drum, flute, trumpet, shirt, boot, glove, hat, cup, plate, bowl, lamp, coin, "
    "feather, parcel, ticket, towel, curtain, sword, shield, anchor, engine",
    "colour": "red, green, blue, yellow, black, white, brown, purple, silver, golden, new, gray, "
    "pink, orange, wooden, striped",
    "quality": "heavy, broken, little, narrow, wet, empty, strange, beautiful, cheap, dusty, "
    "warm, bright, clean, cold, dirty, famous, fine, flat, huge, plain, pretty, rough, round, "
    "sharp, smooth, soft, thick, thin, useful",
    "number": "two, three, four, five, six, seven, eight, nine, ten, twelve, twenty, forty, "
    "eleven, fifteen, thirty, fifty, sixty",
    "animal": "the <beast>, a <colour> <beast>, <whose> <beast>, one <age> <beast>",
    "beast": "horse, dog, cat, rabbit, fox, goat, sheep, bear, mouse, chicken, deer, donkey, cow, "
    "pig, duck, goose, lamb, lion, monkey, pony, puppy, squirrel, tiger, wolf, frog",
    "place": "<near> the <site>",
    "near": "near, behind, beside, by, inside, outside, under, beyond, at, above",
    "site": "river, bridge, market, church, garden, kitchen, harbor, mountain, village, window, "
    "forest, station, castle, school, tower, road, sea, mill, island, valley, barn, beach, cabin, "
    "cave, cellar, cottage, factory, fence, field, fountain, gate, hill, hotel, lake, library, "
    "meadow, museum, office, orchard, palace, pond, stable, street, theater, tunnel, wall",
    "time": "yesterday, last night, this morning, on <day>, after dinner, before sunrise, "
    "in the <season>, at noon, an hour ago, last week",
    "day": "monday, tuesday, wednesday, thursday, friday, saturday, sunday",
    "season": "winter, spring, summer, autumn, evening",
    "weather": "the rain fell, the wind blew, the sun rose, the snow melted, the storm passed, "
    "the fog lifted, the moon was bright, the bell rang, the ice cracked, the thunder rolled, "
    "the stars came out, the sky grew dark",
    "food": "bread, cheese, honey, apples, fish, soup, butter, cake, pears, eggs, rice, meat, "
    "milk, coffee, tea, sugar, salt, beans, onions, potatoes, plums, grapes, cherries, nuts",
}
SUBSETS = {"train-demo": 560, "dev-demo": 50, "test-demo": 50}
EXTRA_SENTENCES = 3000
SAMPLE_RATE = 16_000
VOICES = {"1": "en-us", "2": "en-us+f3", "3": "en-us+m3"}  # By speaker id.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    rng = random.Random(0)
    sentences = generate_distinct_sentences(rng)
    for chapter, (subset, count) in enumerate(SUBSETS.items(), 1):
        texts = list(islice(sentences, count))
        for speaker_index, (speaker, voice) in enumerate(VOICES.items()):
            directory = args.output / subset / speaker / str(chapter)
            directory.mkdir(parents=True)
            lines = []
            for index, text in enumerate(texts[speaker_index :: len(VOICES)]):
                utterance_id = f"{speaker}-{chapter}-{index:04}"
                synthesize_speech(text, voice, rng, directory / f"{utterance_id}.opus")
                lines.append(f"{utterance_id} {text.upper()}\n")
            write_text(directory / f"{speaker}-{chapter}.trans.txt", "".join(lines))
    extra = islice(sentences, EXTRA_SENTENCES)
    write_text(args.output / "extra-text.txt", "".join(f"{text.upper()}\n" for text in extra))


def generate_distinct_sentences(rng: random.Random) -> Iterator[str]:
    """Yield no sentence twice, so that the dev and test sets are disjoint from training."""

    def expand_rules(text: str) -> str:
        return re.sub(
            "<(.*?)>", lambda rule: expand_rules(rng.choice(GRAMMAR[rule[1]].split(", "))), text
        )

    seen = set()
    while True:
        if (sentence := expand_rules("<sentence>")) not in seen:
            seen.add(sentence)
            yield sentence


def synthesize_speech(text: str, voice: str, rng: random.Random, path: Path) -> None:
    voice_options = ["-v", voice, "-s", str(rng.randint(160, 190)), "-p", str(rng.randint(35, 65))]
    wav_bytes = subprocess.check_output(["espeak-ng", *voice_options, "-z", "--stdout", text])
    samples, rate = soundfile.read(io.BytesIO(wav_bytes), dtype="int16")
    samples = np.concatenate(list(resample_array(samples, rate, SAMPLE_RATE))).clip(-1, 1)
    input_options = ["--raw", f"--raw-rate={SAMPLE_RATE}", "--raw-chan=1"]
    encoder_options = ["--bitrate=9", "--framesize=60", "--speech", "--padding=0", "--serial=0"]
    subprocess.run(
        ["opusenc", "--quiet", *input_options, *encoder_options, "-", path],
        input=(32767 * samples).astype(np.int16).tobytes(),
        check=True,
    )


if __name__ == "__main__":
    run_script(main)
