"""Write the made-up garden-centre catalogue and its stock levels into sample_data/."""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path(__file__).resolve().parent.parent / "sample_data"

# Each plant has a code, a name, a position, its full height in cm, and notes.
PLANTS = {
    "Perennials": [
        ("LAV", "Lavender 'Hidcote'", "full sun", 50, "Deep violet spikes in summer. Scented, and loved by bees."),
        (
            "SAL",
            "Salvia 'Caradonna'",
            "full sun",
            60,
            "Purple flowers on near-black stems. Cut back for a second flush.",
        ),
        ("HOS", "Hosta 'Halcyon'", "shade", 45, "Ribbed blue leaves. Slugs like it less than most hostas."),
        ("GER", "Geranium 'Rozanne'", "sun or part shade", 60, "Blue saucers from June until the frosts."),
        ("ECH", "Coneflower 'Magnus'", "full sun", 90, "Pink daisies. Leave the seed heads for finches."),
        ("HEL", "Hellebore 'Winter Ember'", "part shade", 40, "Plum flowers in February. Harmful if eaten."),
        ("VRB", "Verbena bonariensis", "full sun", 150, "Airy stems that you can see through. Self-seeds."),
        ("HEU", "Heuchera 'Crème Brûlée'", "part shade", 30, "Amber leaves all year. Good in pots."),
        ("NEP", "Catmint 'Walker's Low'", "full sun", 60, None),
    ],
    "Shrubs": [
        ("HYD", "Hydrangea 'Annabelle'", "part shade", 150, "Huge white heads that fade to green. Needs moist soil."),
        (
            "BUD",
            "Buddleja 'Black Knight'",
            "full sun",
            300,
            "Honey-scented cones for butterflies. Prune hard in March.",
        ),
        ("CAM", "Camellia 'Donation'", "part shade", 400, "Pink, semi-double, in spring. Acid soil only."),
        ("SAR", "Sweet box", "shade", 120, "Tiny, strongly scented winter flowers, then black berries."),
        ("COR", "Dogwood 'Midwinter Fire'", "sun or part shade", 150, "Orange and red stems once the leaves drop."),
        ("ROS", "Rose 'Wharfedale Blush'", "full sun", 110, "Repeat-flowering, with a scent of pear. Thorny."),
        ("CHO", "Mexican orange blossom", "full sun", 200, "Glossy evergreen. Shelter it from cold wind."),
    ],
    "Climbers": [
        ("CLE", "Clematis 'Étoile Violette'", "sun or part shade", 400, "Late purple flowers. Keep the roots cool."),
        ("JAS", "Star jasmine", "full sun", 600, "Evergreen and scented. Best on a warm wall."),
        ("LON", "Honeysuckle 'Serotina'", "part shade", 500, "Evening scent. The berries are for birds, not people."),
        ("WIS", "Wisteria 'Prolific'", "full sun", 900, "Grafted, so it flowers young. Needs strong wires."),
    ],
    "Herbs and fruit": [
        ("RSM", "Rosemary 'Miss Jessopp's Upright'", "full sun", 120, "For roasts and low hedges. Hates wet feet."),
        ("MNT", "Moroccan mint", "part shade", 50, "The one for tea. Spreads, so keep it in a pot."),
        ("THY", "Lemon thyme", "full sun", 20, "Good with fish, and between paving stones."),
        ("BLU", "Blueberry 'Bluecrop'", "full sun", 150, "Crops in August. Ericaceous compost and rainwater."),
        ("FIG", "Fig 'Brown Turkey'", "full sun", 300, "Fruits best with its roots confined."),
        ("RHU", "Rhubarb 'Timperley Early'", "sun or part shade", 80, "Good for forcing. The leaves are not edible."),
    ],
    "Grasses and ferns": [
        ("STI", "Ponytail grass", "full sun", 60, "Moves in the lightest breeze."),
        ("HAK", "Japanese forest grass", "part shade", 35, "Gold-striped mounds. Dies back in winter."),
        ("DRY", "Male fern", "shade", 100, "Copes with dry shade under trees."),
    ],
    "Houseplants": [
        ("MON", "Swiss cheese plant", "bright, indirect light", 200, "Give it a moss pole. Toxic to pets."),
        ("SAN", "Snake plant", "any light", 90, "Water once a month in winter."),
        ("CAL", "Calathea 'Medallion'", "low light", 60, "Folds its leaves at night.\nLikes humid air & soft water."),
    ],
}
POT_LITRES = {"Shrubs": [2, 3, 5, 10, 15], "Climbers": [1.5, 2, 3, 5, 10]}
# Each product has a code, a name, a category, its variants, its lowest price, and notes.
GOODS = [
    (
        "CMP",
        "Peat-free compost",
        "Compost",
        ["10 L", "25 L", "40 L", "50 L"],
        3.5,
        "Composted bark, coir and wood fibre.",
    ),
    ("ERI", "Ericaceous compost", "Compost", ["10 L", "25 L", "40 L", "50 L"], 4.5, "For camellias and blueberries."),
    (
        "POT",
        "Terracotta pot",
        "Pots",
        ["15 cm", "23 cm", "31 cm", "43 cm"],
        2.5,
        "Frost-resistant, with a drainage hole.",
    ),
    ("GLZ", "Glazed planter", "Pots", ["teal", "oxblood", "cream", "slate"], 18.0, "Each glaze varies a little."),
    ("SEC", "Secateurs", "Tools", ["bypass", "anvil", "left-handed", "ratchet"], 14.0, "Cuts stems up to 20 mm."),
    ("HSE", "Garden hose", "Tools", ["10 m", "15 m", "30 m", "50 m"], 12.0, 'Kink-resistant, with 1/2" fittings.'),
    ("GLV", "Gardening gloves", "Tools", ["small", "medium", "large", "child's"], 5.0, None),
    (
        "TUL",
        "Tulip 'Queen of Night'",
        "Bulbs",
        ["7 bulbs", "15 bulbs", "30 bulbs", "60 bulbs"],
        4.0,
        "Plant in November.",
    ),
    (
        "SWP",
        "Sweet pea seeds",
        "Seeds",
        ["pastel", "crimson", "dwarf", "heritage"],
        2.0,
        "Pick often for more flowers.",
    ),
    ("FDR", "Bird feeder", "Wildlife", ["seed", "peanut", "suet", "squirrel-proof"], 7.0, "Comes apart for cleaning."),
]


def make_products(rng: random.Random) -> list[dict[str, object]]:
    rows: list[tuple[object, ...]] = []
    for category, plants in PLANTS.items():
        for code, name, position, height, notes in plants:
            for litres in POT_LITRES.get(category, [0.5, 1, 2, 3, 5]):
                price = round(4 + litres * rng.uniform(3, 4.5)) - 0.01
                rows.append((f"{code}-{litres}L", name, category, float(litres), position, height, price, notes))
    for code, name, category, variants, lowest_price, notes in GOODS:
        for number, variant in enumerate(variants, 1):
            price = round(lowest_price * (0.6 + 0.4 * number)) + 0.49
            rows.append((f"{code}-{number:02}", f"{name}, {variant}", category, None, None, None, price, notes))
    rng.shuffle(rows)
    names = ("sku", "name", "category", "pot_litres", "position", "height_cm", "price_gbp", "notes")
    added = (date(2026, 1, 5) + timedelta(days=rng.randrange(300)) for _ in rows)
    return [dict(zip(names, row, strict=True)) | {"added": day} for row, day in zip(rows, added, strict=True)]


def write_csv(path: Path, rows: list[dict[str, object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: f"{cell:g}" if isinstance(cell, float) else cell for name, cell in row.items()})


def main() -> None:
    rng = random.Random(7)
    rows = make_products(rng)
    pq.write_table(pa.Table.from_pylist(rows), FOLDER / "products.parquet", compression="zstd")
    write_csv(FOLDER / "products.csv", rows)
    stock = [
        {"sku": row["sku"], **{town: max(0, rng.randint(-15, 60)) for town in ("leeds", "bristol")}} for row in rows
    ]
    write_csv(FOLDER / "stock.csv", stock)


if __name__ == "__main__":
    main()
