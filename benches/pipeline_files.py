"""The files of the pipeline benchmark. They are seeded noise, in the shapes of well-known kinds of data."""

import gzip
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

COUNTS = [f"I{number}" for number in range(1, 14)]
CODES = [f"C{number}" for number in range(1, 27)]
AMOUNTS = [f"n{number}" for number in range(100)]
KINDS = [f"k{number}" for number in range(12)]
READINGS = [f"s{number}" for number in range(16)]
SIGNALS = [f"f{number}" for number in range(300)]
ITEMS = 60_000

Random = np.random.Generator


def with_gaps(random: Random, values: np.ndarray | pl.Series, share: float) -> pl.Series:
    return pl.Series(values).scatter(np.flatnonzero(random.random(len(values)) < share), None)


def skewed(random: Random, words: Sequence[str], rows: int) -> pl.Series:
    """Draws words by Zipf's law, as categories are distributed in real data."""
    return pl.Series(words).gather((random.zipf(1.2, rows) - 1) % len(words))


def times(random: Random, rows: int) -> pl.Series:
    seconds = pl.Series(1_700_000_000 + random.integers(0, 365 * 86_400, rows))
    return (seconds * 1000).cast(pl.Datetime("ms")).dt.strftime("%Y-%m-%d %H:%M:%S")


def clicks(random: Random, folder: Path) -> None:
    rows = 2_000_000
    columns = {"label": pl.Series(random.binomial(1, 0.25, rows))}
    for name in COUNTS:
        counts = np.power(10, random.uniform(0, 3, rows)).astype(np.int64) - 2
        columns[name] = with_gaps(random, counts, random.uniform(0, 0.45))
    for number, name in enumerate(CODES):
        words = [f"x{code:07x}" for code in random.choice(1 << 28, 10 ** (number % 5 + 1), replace=False)]
        columns[name] = with_gaps(random, skewed(random, words, rows), number % 3 / 10)
    pl.DataFrame(columns).write_csv(folder / "clicks.csv")


def loans(random: Random, folder: Path) -> None:
    rows = 400_000
    kinds_of_amount: list[Callable[[], np.ndarray]] = [
        lambda: random.integers(-20_000, 0, rows),
        lambda: random.lognormal(8, 2, rows).round(1),
        lambda: random.random(rows).round(4),
    ]
    columns = {"id": pl.Series(np.arange(rows)), "target": pl.Series(random.integers(0, 2, rows))}
    for number, name in enumerate(AMOUNTS):
        columns[name] = with_gaps(random, kinds_of_amount[number % 3](), number % 4 / 5)
    for number, name in enumerate(KINDS):
        columns[name] = skewed(
            random, [f"Group {group}, type {number}" for group in range(5 * number + 4)], rows
        )
    pl.DataFrame(columns).write_csv(folder / "loans.csv")


def ratings(random: Random, folder: Path) -> None:
    rows = 10_000_000
    columns = {
        "userId": np.sort(random.integers(0, 160_000, rows)),
        "itemId": (random.zipf(1.1, rows) - 1) % ITEMS,
        "rating": random.integers(1, 11, rows) / 2,
        "ts": random.integers(1_000_000_000, 2_000_000_000, rows),
    }
    pl.DataFrame(columns).write_csv(folder / "ratings.csv")
    attributes = {name: random.random(ITEMS).round(3) for name in READINGS}
    pl.DataFrame({"itemId": np.arange(ITEMS)} | attributes).write_csv(folder / "items.csv")


def sensors(random: Random, folder: Path) -> None:
    rows = 1_000_000
    step, machine = np.divmod(np.arange(rows), 500)
    log = pl.DataFrame(
        {"t": step, "machine": machine} | {name: random.normal(50, 10, rows).round(3) for name in READINGS}
    )
    for name in ("parts", "gzip"):
        (folder / name).mkdir(exist_ok=True)
    for number, part in enumerate(log.iter_slices(rows // 4000)):
        part.write_csv(folder / f"parts/{number:05}.csv")
    for number, part in enumerate(log.iter_slices(rows // 16)):
        (folder / f"gzip/{number:02}.csv.gz").write_bytes(gzip.compress(part.write_csv().encode(), 6))


def savetxt(random: Random, folder: Path) -> None:
    values = random.normal(size=(40_000, len(SIGNALS)))
    np.savetxt(folder / "savetxt.csv", values, delimiter=",", header=",".join(SIGNALS), comments="")


def orders(random: Random, folder: Path) -> None:
    rows, known = 4_000_000, 50_000
    products = [f"SKU-{code:08d}" for code in random.choice(10**8, known + known // 10, replace=False)]
    catalogue = {
        "sku": random.permutation(products)[:known],
        "category": skewed(random, ["toys", "tools", "food", "books", "garden"], known),
        "weight": random.lognormal(0, 1, known).round(2),
    }
    pl.DataFrame(catalogue).write_csv(folder / "products.csv")
    columns = {
        "placed": times(random, rows),
        "sku": skewed(random, products, rows),
        "status": skewed(random, ["delivered", "shipped", "returned", "cancelled"], rows),
        "country": skewed(random, ["us", "US", "de", "DE", "fr", "Jp", "br"], rows),
        "quantity": random.integers(1, 9, rows),
        "price": random.lognormal(3, 1, rows).round(2),
        "discount": with_gaps(random, random.integers(1, 50, rows) / 100, 0.7),
    }
    pl.DataFrame(columns).write_csv(folder / "orders.csv")


def requests(random: Random, folder: Path) -> None:
    rows = 3_000_000
    sections = ["api", "static", "shop", "blog"]
    paths = [f"/{sections[page % 4]}/{'v2/' * (page % 3)}page-{page}" for page in range(20_000)]
    hosts = [f"host{number}.example.com" for number in range(2000)]
    agents = ["Mozilla/5.0 (X11; Linux x86_64)", "Mozilla/5.0 (iPhone, Mobile)", "curl/8.5", "Searchbot/2.1"]
    columns = {
        "day": times(random, rows).str.slice(0, 10),
        "host": skewed(random, hosts, rows),
        "path": skewed(random, paths, rows),
        "agent": with_gaps(random, skewed(random, agents, rows), 0.05),
        "code": random.choice([200, 200, 200, 301, 404, 500], rows),
        "size": random.lognormal(8, 2, rows).astype(np.int64),
    }
    pl.DataFrame(columns).write_csv(folder / "requests.csv")
    owners = {
        "host": hosts[::2],
        "tier": skewed(random, ["free", "pro", "team"], 1000),
        "age": random.integers(0, 3000, 1000),
    }
    pl.DataFrame(owners).write_csv(folder / "hosts.csv")


Writer = Callable[[Random, Path], None]
CSV_WRITERS: list[Writer] = [clicks, loans, ratings, sensors, savetxt, orders, requests]


def made(folder: Path, writers: Sequence[Writer]) -> Path:
    """Calls those of `writers` whose files `folder` does not have yet."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, write in enumerate(writers):
        finished = folder / f"{write.__name__}.finished"
        if not finished.exists():
            write(np.random.default_rng(seed), folder)
            finished.touch()
    return folder
