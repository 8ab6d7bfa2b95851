"""Tests for the rule `numbers`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkgen.validation.rules import RULES


def unsupported(source, text):
    return [excerpt for finding in RULES["numbers"]([source]).check(text) for excerpt in finding.excerpts]


SUPPORTED = [
    ("threads: 1200", "1,200 threads, 1.200 Fäden, 1 200 fils, 1\u202f200 fils, 1'200 Fäden, 1&nbsp;200 fils"),
    ("1.299,90 EUR", "Now 1,299.90 or 1 299,9 or 1299.9"),
    ("150000 rupees", "₹1,50,000"),
    ("0.75 l", "0,750 l, or .75 l, or ¾ l, or 3/4 l"),
    ("1 1/2 in", 'A 1½" or 1.5" or 1-1/2" pipe'),
    ("weight_kg: 2.000", "It weighs 2 kg."),
    ("weight_kg: 0.30000000000000004", "It weighs 0.3 kg."),
    ("tolerance: 5e-05", "Within 0.00005 mm."),
    ("120x60x75cm", "120 × 60 × 75 cm"),
    ("ages 3-6", "For ages 3 to 6 (3–6)."),
    ("model: XR-500b, 18V", "The XR500B runs on 18 V."),
    ("Pixel 9, storage 256", "Pixel 9 256 GB"),
    ("Pixel 9, battery 4700", "Pixel 9 4 700 mAh"),
    ("sizes: 38 | 40 | 42", "In 38,40,42 or 38/40/42."),
    ('{"sizes":[38,40]}', "In 38 and 40."),
    ("boot,38,40,black", "In 38 and 40."),
    (r'{"range": "10\u201340"}', "From 10 to 40."),
    ("2025-03-07", "Out on 7 March 2025 (07.03.2025, 3/7/2025), the 7th."),
    ("March 7, 2025", "2025年3月7日, 2025-03-07"),
    ("opens at 9 am", "Open from 9:00."),
    ("Android 4.4.2", "It runs Android 4.4 (4.4.2)."),
    ("third generation, Twelve cups, a dozen", "The 3rd generation makes 12 cups."),
    ("octa-core, dual SIM, 65K colours", "8 cores, 2 SIM cards and 65,000 colours"),
    ("80% wool", "80 % Wolle, %80 yün, ８０％, ٨٠٪, ८० प्रतिशत, ๘๐"),
    ("٢٫٥ كغ", "2.5 kg"),
    ("25 square metres", "25 m², 25 m2, 25 m<sup>2</sup>, low in CO₂"),
    ("low in CO₂", "Low in CO2."),
    ("1500000 copies, 20000 hours", "1.5 million copies, 20k hours, 2万小时"),
    ("12000 and 350000000", "1万2000円, 1万2千円, 1만 2천 원, 3億5000万, 3億5千万"),
    ("1万2000円, 5천원", "12,000 yen or 5,000 won"),
    ("10000 steps, 2 straps", "1만 2개"),
    ("2500000 sold, 10000 hours", "2,5 Mio., 2,5 Millionen, 2,5 millones, 2,5\u00a0млн, 10 mil horas, 10 tys."),
    ("19.99 EUR, 1.85 m", "19€99 pour 1m85"),
    ("3万回", "30,000 times"),
    ("-18 °C", "Down to −18 °C, or 18 degrees below zero."),
    ('<item weight="40"/>', "It weighs 40 g."),
    ("Kindle\n11. Generation", "Der Kindle der 11. Generation"),
    ("kettle", "1) Fill\n2) Boil\n  (3) Pour\n**4.** Wait\n### 5. Drink\n6、洗う\n7️⃣ Dry"),
    ("kettle", "Step 1: fill it. Step 2: boil it. Step 3: pour."),
    ("kettle", '<ol start="4"><li style="width:50%">5. It&#39;s hot&#x21;</li></ol>'),
]
UNSUPPORTED = [
    ("450 ml", "45 ml or 4500 ml or 4.5 l", ["45", "4500", "4.5"]),
    ("1,7 l", "1 l or 7 l or 17 l", ["1", "7", "17"]),
    ("2 shelves, 5 hooks", "2.5 m or 2,5 m", ["2.5", "2,5"]),
    ("2,000 g", "2 kg", ["2"]),
    ("2 l", "2,000 ml, 2.000 ml or 2 000 ml", ["2,000", "2.000", "2 000"]),
    ("12000", "1万3000円", ["1万3000"]),
    ("19.99", "19€90", ["19€90"]),
    ("120x60", "120x80", ["80"]),
    ("model A54", "The A55", ["55"]),
    ("thirty cups, often", "30 cups for 10", ["30", "10"]),
    ("First, it may boil.", "1 cup in 5 minutes", ["1", "5"]),
    ("<h3>Kettle&#8482;</h3>", "3 or 8482", ["3", "8482"]),
    ("1. Be brief.\n2. Be kind.", "It has 2 lids.", ["2"]),
    ("kettle", "1987. A good year for ½ of us.", ["1987", "½"]),
    ("kettle", "42.", ["42"]),
    ("5 kg", "２.５ kg", ["２.５"]),
    ("kettle", "<b>Under <4 kg and >३ kg</b>", ["4", "३"]),
    ("kettle", "1. Boils in 2 minutes\n2. Rated 3. Good", ["2", "3"]),
]


def test_a_number_may_be_spelled_differently_from_its_source():
    assert [(text, found) for source, text in SUPPORTED if (found := unsupported(source, text))] == []


@pytest.mark.parametrize(("source", "text", "expected"), UNSUPPORTED)
def test_a_new_number_is_reported_as_the_text_spells_it(source, text, expected):
    assert unsupported(source, text) == expected


def test_json_numbers_are_compared_by_value_with_every_source():
    rule = RULES["numbers"](["Two lids, 1,5 l", "-20 °C, 0.00001 g, 3.000 W"])
    assert [number for number in (2, 2.0, 1.5, -20, 1e-05, 3000) if rule.check_number(number)] == []
    assert all(rule.check_number(number) for number in (15, 1500, 0.2, 1e300))


def test_a_message_stays_short():
    (finding,) = RULES["numbers"]([""]).check("; ".join(map(str, range(5000))) + " " + "9" * 5000)
    assert len(finding.message) < 400 and len(finding.excerpts) == 20


@settings(max_examples=300, deadline=None)
@given(st.text("0012359٣.,,  '/-½ke+万千m€\u00a0x", max_size=14))
def test_a_text_that_copies_its_source_passes(text):
    assert unsupported(text, text) == []
