"""A shop's nights, in each of which `bulkgen run shop.toml --quiet` is the only command."""

import csv
import io
import shutil

import pytest
from provider import API_KEY
from workspace import PRICES, ROOT

BODY = "Body (HTML)"
DESCRIBE = {"review": "required", "prompt": 'Sell {{ Title }}: {{ row["Body (HTML)"] }}'}
SINGLE_JOB = DESCRIBE | {"fill": {BODY: "{% if row.Title %}<p>{{ content }}</p>{% endif %}"}}
JOB_WITH_STEPS = {
    "steps": {"describe": DESCRIBE, "translate": {"prompt": "In French: {{ describe }}"}},
    "fill": {
        BODY: "{% if row.Title %}<p>{{ describe }}</p>{% endif %}",
        "French": "{% if row.Title %}{{ translate }}{% endif %}",
    },
}


def to_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue().encode()


class Shop:
    """A shop and its editor, who exchange files with a job on a machine that keeps its disk."""

    def __init__(self, ws, keys, webhook, location):
        self.ws = ws
        self.webhook = webhook
        self.keys = keys
        self.location = location
        self.products = [row | {"French": ""} for row in ws.table(ROOT / "sample_data/shop.csv")]
        self.machine = ws.folder / "machine"
        self.decisions = ws.folder / "decisions"
        self.key_file = ws.write("secrets/syntic", f"{API_KEY}\n")

    def read(self, name):
        return (self.ws.folder / name).read_bytes()

    def write(self, name, content):
        self.ws.write(name, content)

    def start_machine(self):
        files = {"fill": "import.csv", "review": "review.csv", "report": "report.html"}
        self.ws.job(
            name="machine/shop.toml",
            input="${SHOP}/shop.csv",
            output="${SHOP}/texts.parquet",
            group="Handle",
            api_key_file=str(self.key_file),
            prices=PRICES,
            publish={"decisions": str(self.decisions)} | {key: "${SHOP}/" + name for key, name in files.items()},
            notify=self.webhook.table,
            limits={"max_input_age": "36h"},
            **self.keys,
        )

    def night(self, code=0):
        """Run the night's command and check its notice. Return the prompts that it paid for, and what it printed."""
        self.start_machine()
        request_count = len(self.ws.provider.requests)
        done = self.ws.cli("run", "shop.toml", "--quiet", cwd=self.machine, code=code)
        assert self.webhook.take("on_failure" if code else "on_success")["exit_code"] == code
        prompts = sorted(request.prompt for request in self.ws.provider.requests[request_count:])
        return prompts, done.stdout + done.stderr

    def table(self, name):
        return list(csv.DictReader(io.StringIO(self.read(name).decode("utf-8-sig"))))

    def export(self, **cells):
        self.write("shop.csv", to_csv([row | cells for row in self.products]))

    def texts_to_import(self, column=BODY):
        return {row["Handle"]: row[column] for row in self.table("import.csv") if row["Title"]}

    def import_texts(self):
        imported = {(row["Handle"], row["Option1 Value"]): row for row in self.table("import.csv")}
        self.products = [row | imported.get((row["Handle"], row["Option1 Value"]), {}) for row in self.products]

    def return_sheet(self, name, cells_by_id):
        lines = [line | cells_by_id.get(line["id"], {}) for line in self.table("review.csv")]
        self.ws.write(self.decisions / name, to_csv(lines))


class ContainerShop(Shop):
    """A shop whose files are in a bucket, and whose job starts on an empty disk every night."""

    def __init__(self, ws, keys, webhook, bucket):
        super().__init__(ws, keys, webhook, f"s3://{bucket.name}")
        self.bucket = bucket

    def read(self, name):
        return self.bucket.read(name)

    def write(self, name, content):
        self.bucket.store.put(name, content)

    def start_machine(self):
        shutil.rmtree(self.machine, ignore_errors=True)
        super().start_machine()


@pytest.fixture(params=["on one machine", "in fresh containers"])
def shop(request, ws, keys, webhook, numbered, monkeypatch):
    if request.param == "on one machine":
        shop = Shop(ws, keys, webhook, str(ws.folder))
    else:
        shop = ContainerShop(ws, keys, webhook, request.getfixturevalue("bucket"))
    monkeypatch.setenv("SHOP", shop.location)
    monkeypatch.delenv("SYNTIC_API_KEY")
    return shop


@pytest.mark.parametrize("keys", [SINGLE_JOB, JOB_WITH_STEPS], ids=["a single job", "a job with steps"])
def test_one_command_takes_a_shop_through_its_nights(ws, shop, keys):
    has_steps = "steps" in keys
    apron, _, pot, can, *_ = prompts = [f"Sell {row['Title']}: {row[BODY]}" for row in shop.products if row["Title"]]

    def translations(*texts):
        return [f"In French: {text}" for text in texts if has_steps]

    # The first night drafts every text, and gives the shop none of them.
    shop.export()
    assert shop.night() == (sorted(prompts), "")
    assert shop.texts_to_import() == {} and len(shop.table("review.csv")) == 6

    # The editor's decisions take effect in one night, which also replaces the rejected text.
    decisions = {
        "potting-apron": {"decision": "approve"},
        "rose-gloves": {"content": "Soft & tough."},
        "long-tom-pot": {"decision": "reject", "note": "Too dull."},
    }
    shop.return_sheet("sheet.csv", decisions)
    assert shop.night() == ([*translations(f"{apron} #1", "Soft & tough."), pot], "")
    assert shop.texts_to_import() == {"potting-apron": f"<p>{apron} #1</p>", "rose-gloves": "<p>Soft &amp; tough.</p>"}
    assert [line["content"] for line in shop.table("review.csv")][:2] == [f"{pot} #2", f"{can} #1"]
    if has_steps:
        assert shop.texts_to_import("French")["rose-gloves"] == "In French: Soft & tough. #1"

    # The export comes back with those texts and new stock levels, which costs nothing and leaves nothing to import.
    shop.import_texts()
    shop.export(**{"Variant Inventory Qty": "3"})
    assert shop.night() == ([], "")
    assert shop.texts_to_import() == {}

    # A broken export is refused. Only the report is written.
    report = shop.read("report.html")
    shop.return_sheet("sheet.csv", {"long-tom-pot": {"decision": "approve"}})
    shop.export(**{BODY: ""})
    paid, printed = shop.night(code=2)
    assert paid == [] and BODY in printed
    assert shop.texts_to_import() == {} and shop.read("report.html") != report

    # With the export repaired, the approval that arrived on the bad night reaches the shop.
    shop.export()
    assert shop.night() == (translations(f"{pot} #2"), "")
    assert shop.texts_to_import() == {"long-tom-pot": f"<p>{pot} #2</p>"}
    assert [path.name for path in shop.decisions.iterdir()] == ["applied"]
    assert len(list(shop.decisions.glob("applied/*"))) == 2

    # Even a machine that has run none of these nights has every request in its ledger.
    shop.start_machine()
    ledger = ws.ledger("machine/shop.toml")
    assert sorted(row["request_id"] for row in ledger) == sorted(request.request_id for request in ws.provider.requests)
