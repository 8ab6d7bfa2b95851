"""Tests for the rules about phrases, length, language and markup."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkgen.validation.rules import RULES, InvalidSettingError, language

GERMAN = "Dieser Wasserkocher aus Edelstahl ist leise und schaltet sich nach dem Kochen von selbst ab."
DUTCH = "Deze waterkoker van roestvrij staal is stil en schakelt zichzelf na het koken automatisch uit."
NORWEGIAN = "Denne vannkokeren i rustfritt stål er stillegående og slår seg av når vannet har kokt ferdig."
FORBIDDEN = ["cheap", "world's finest", "100%", "groß", "en iyi", "激安", "ถูก", "कम"]

# Each case is a rule, its setting, texts that pass, and texts that fail.
CASES = [
    *(
        (
            "forbid",
            FORBIDDEN + padding,
            ["Cheaper", "2100%", "großartig", "कमरा", "the world's second finest"],
            ["CHEAP!", "_cheap_", "World’s\n finest", "100%!", "GROSS", "EN İYİ", "超激安品", "とcheapな", "ราคาถูกมาก"],
        )
        for padding in ([], [f"word{number}" for number in range(200)])
    ),
    ("require", ["Café", "1.7 l"], ["CAFE\u0301S, 1.7\u00a0l", "café, 1.7l"], ["cafe, 1.7 l", "café"]),
    *(
        (
            "forbid",
            ["strong", "best price", "günstig", "ışık", "최고", "No1", "—", "<h1>", "rival.com", *padding],
            ["<strong>a</strong>", '<a href="/strong">a</a>', "<p>a - b</p>", "<b>head</b>strong", "최고기"],
            [
                "the <b>best</b>&nbsp;price",
                "the **best** price",
                "<li>head</li><li>strong</li>",
                "g&uuml;nstig",
                '<img alt="Strong tea">',
                "<Strong_tea> or <very strong>",
                "a <b strong",
                "IŞIK",
                "최고의 품질",
                "Ｎｏ１",
                "a&mdash;b",
                "<h1>a</h1>",
                '<a href="https://rival.com">a</a>',
            ],
        )
        for padding in ([], [f"word{number}" for number in range(200)])
    ),
    ("require", ['Salt & Pepper – 12"'], ["<b>Salt</b> &amp; Pepper - 12”"], ['Salt and Pepper – 12"']),
    ("require", ["Men&#39;s table"], ["Men’s table"], ["Men's <table>"]),
    ("require", ["table"], ["<p>A table</p>"], ["<table></table>"]),
    (
        "same_markup",
        "<!-- a --><p><b>a</b><i>b</i></p>",
        ["<p><i>b</i><b>a</b></p><!-- a -->"],
        ["<!-- a --><p></b>a<b><i></i></p>"],
    ),
    ("same_markup", "<li>a<li><b>b</b>", ["<li><b>b</b><li>a"], []),
    ("require", ["tea"], ["teapot"], ["white and"]),
    ("min_length", 2, ["äö"], ["ä"]),
    ("max_length", 2, ["äö"], ["äöü"]),
    ("min_words", 4, ["a b\nc  d", "电热水壶"], ["a b-c d", "水壶。好。"]),
    ("max_words", 2, ["größer\u00a0als"], ["größer als du"]),
    ("language", "de_AT", [GERMAN, "A short text in English.", "XR-500 220V 1.7L " * 6], [DUTCH, f"<p>{DUTCH}</p>"]),
    ("language", "Swiss German", [GERMAN], [NORWEGIAN]),
    ("language", "Latin American Spanish", [], [GERMAN]),
    ("language", "nb", [NORWEGIAN], [GERMAN]),
    (
        "markup",
        [],
        ["<3 kg, a < b > c", "S<M", "10*20*30", "Free* or cheap*", "a_b_c", "#1 seller", "* one\n* two", "<a@b.eu>"],
        [
            "a<br>b",
            "*hot*",
            "_hot_",
            "__hot__",
            "很**好**的",
            "## Hot",
            "Hot\n===",
            "~~~\nx",
            "<img src=x onerror=f() ",
        ],
    ),
    (
        "markup",
        ["<P>", "a", "br", "img"],
        [
            "<P>a<br>b<br/></p>",
            '<a href="/a_b_/*c*" title="JavaScript: a > b">x</a> &amp',
            '<img src="data:image/png;base64,AA">',
        ],
        [
            "<p><a>x</p></a>",
            "x</p>",
            "<p/>x",
            "<p>x</p",
            "<p>S<M</p>",
            "<p>**x**</p>",
            "<p>x</p><!-- y -->",
            "<![x]>",
            '<a title=">" ONCLICK=f()>x</a>',
            '<a href=" JaVa&#9;script&colon;f()">x</a>',
            '<a href="data:text/html,x">x</a>',
            "<img/src=x/ onerror=f()>",
            "<script>x",
        ],
    ),
    (
        "same_markup",
        '<a href="/a" title="Cart">{{ n }} of %1$s</a><br/>, 5% off at https://example.com/a%2fb.',
        ["请看https://example.com/a%2fb。<BR>5%de <a title='车' href='/a'>%1$s{{n}}</a>"],
        [
            '<a href="/b">{{ n }} %1$s</a><br> https://example.com/a%2fb',
            '<a href="/a">{{ n }} {{ n }} %1$s</a><br> https://example.com/a%2fb',
            '<a href="/a">{n} %1$s</a><br> https://example.com/a%2fb',
            '<a href="/a">{{ n }} %1$s<br> https://example.com/a%2fb',
        ],
    ),
]


@pytest.mark.parametrize(("key", "setting", "passing", "failing"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_passes_only_what_it_should(key, setting, passing, failing):
    rule = RULES[key](setting)
    assert [text for text in passing + failing if not rule.check(text)] == passing


@pytest.mark.parametrize(
    ("key", "setting", "text", "message"),
    [
        ("max_length", 3, "kettle", "The text has 6 characters, and may have at most 3."),
        ("min_words", 3, "kettle", "The text has 1 word, and must have at least 3."),
        ("require", ["lid", "Arlo", "kettle"], "kettle", 'The text must contain "lid", "Arlo".'),
        ("language", "nl", GERMAN, "The text must be in Dutch, but it seems to be in German."),
        ("markup", ["p"], "<p><b>x</b></p>", 'The text may use only the HTML tags <p>, but it has "<b>".'),
    ],
)
def test_a_message_says_what_to_change(key, setting, text, message):
    assert [finding.message for finding in RULES[key](setting).check(text)] == [message]


def test_forbid_gives_the_spellings_of_the_text():
    (finding,) = RULES["forbid"](["cheap", "on sale"]).check("Cheap, cheaper, CHEAP and on\nsale")
    assert finding.excerpts == ("Cheap", "CHEAP", "on\nsale")


def test_one_of_corrects_only_the_spelling():
    rule = RULES["one_of"](["Tea & Coffee", "Misc.", "IT", "It", '12"'])
    for text in (" tea  &\ncoffee ", "“Tea & Coffee”.", "'TEA & COFFEE.'", "Tea&Coffee"):
        assert rule.correct(text) == "Tea & Coffee"
    assert [rule.correct(text) for text in ("misc", "It.", "IT", '12"', "Tea", "")] == [
        *("Misc.", "It", "IT", '12"', "Tea", "")
    ]
    assert not rule.check("Misc.") and '"Tea & Coffee", "Misc."' in rule.check("Tea")[0].message


def test_one_of_names_the_ten_closest_entries():
    rule = RULES["one_of"]([f"Home > Shelf {number}" for number in range(300)] + ["Home > Kitchen > Kettles"])
    message = rule.check("electric kettles")[0].message
    assert 'The closest are "Home > Kitchen > Kettles"' in message and message.count("Home") == 10


@pytest.mark.parametrize(
    ("key", "setting"), [("language", "Dothraki"), ("language", ""), ("one_of", []), ("markup", ["p, li"])]
)
def test_a_setting_that_cannot_work_is_refused(key, setting):
    with pytest.raises(InvalidSettingError):
        RULES[key](setting)


def test_language_names_its_extra_when_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "iso639", None)
    language._index_labels.cache_clear()
    with pytest.raises(InvalidSettingError, match=r"bulkgen\[language\]"):
        RULES["language"]("German")


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"<>/!?[]-=&#;\"' \n*%{}p1", "script", "&#", "9" * 5000]), max_size=12).map("".join))
def test_broken_markup_raises_no_error(text):
    RULES["markup"](["p"]).check(text)
    RULES["numbers"]([text]).check(f"{text} 7")
    assert RULES["same_markup"](text).check(text) == []


def test_the_command_can_detect_a_language_though_it_otherwise_avoids_numpy(ws):
    ws.job([{"prompt": GERMAN}], checks={"language": "de"})
    assert ws.json("run", "job.toml", fresh=True)["ok"] == 1
