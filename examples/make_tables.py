"""Writes the manual's sample files into the working folder. All their values are made up.

python make_tables.py            the CSV files, for which nothing need be installed
python make_tables.py --photos   also a folder of pictures, which needs Pillow
"""

import csv
import datetime
import math
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

draw = random.Random(0)
Rows = Iterator[list[object]]


def write(name: str, header: str, rows: Iterable[list[object]]) -> None:
    if Path(name).exists():
        return print(f"{name} is there already, and was left as it is")
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])


def customers() -> Rows:
    for number in range(1, 2001):
        age, income, calls = (
            draw.randint(18, 80),
            round(draw.lognormvariate(10.6, 0.4), -2),
            draw.randint(0, 9),
        )
        city, plan = draw.choice(["Lima", "Oslo", "Pune", "Accra"]), draw.choice(["basic", "plus", "family"])
        risk = 0.7 * calls - 0.05 * age + 2 * (plan == "basic") - 2 + draw.gauss(0, 1)
        known_age, known_income = "" if number % 17 == 2 else age, "NA" if number % 11 == 3 else int(income)
        yield [number, known_age, known_income, calls, city, plan, "yes" if risk > 0 else "no"]


def sales() -> Rows:
    for shop in range(1, 7):
        for day in range(300):
            sold = shop * 20 * (1.5 + math.sin(2 * math.pi * day / 7 + shop) + draw.gauss(0, 0.1))
            yield [f"shop{shop}", datetime.date(2024, 1, 1) + datetime.timedelta(day), round(sold)]


def ratings() -> Rows:
    for user in range(1, 201):
        film = draw.randrange(100)
        for day in sorted(draw.sample(range(365), 20)):
            film = (film + draw.randint(1, 3)) % 100
            yield [user, f"film{film}", datetime.date(2024, 1, 1) + datetime.timedelta(day)]


def reviews() -> Rows:
    words = {"good": ["superb", "charming", "moving", "clever"], "bad": ["dull", "awful", "slow", "silly"]}
    for number in range(1, 401):
        verdict, subject = draw.choice(list(words)), draw.choice(["plot", "acting", "music", "ending"])
        yield [number, f"The {subject} was {draw.choice(words[verdict])}, I thought.", verdict]


def wide() -> Rows:
    """Col29 is a class from 0 to 3, which lifts a quarter of the other columns."""
    for row in range(2000):
        cells: list[object] = [
            (draw.randrange(7) + 10 * (column % 4 == row % 4)) / 100 for column in range(1623)
        ]
        cells[28] = row % 4
        yield cells


def write_photos() -> None:
    from PIL import Image

    for name, colour in {"sea": (30, 90, 200), "forest": (30, 140, 60)}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(40):
            noise = Image.frombytes("RGB", (96, 64), draw.randbytes(96 * 64 * 3))
            Image.blend(Image.new("RGB", noise.size, colour), noise, 0.3).save(f"photos/{name}/{number}.jpg")


if __name__ == "__main__":
    write("customers.csv", "id,age,income,calls,city,plan,churned", customers())
    write("sales.csv", "shop,day,sold", sales())
    write("ratings.csv", "user_id,film,day", ratings())
    write("reviews.csv", "id,text,verdict", reviews())
    write("dataset.csv", ",".join(f"Col{column}" for column in range(1, 1624)), wide())
    if "--photos" in sys.argv:
        write_photos()
