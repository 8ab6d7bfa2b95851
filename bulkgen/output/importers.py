"""Lists what shops' importers need in an import file, besides the id and the filled columns.

An export may be hours old, so every other cell is left out: importing it would reset the shop's stock and prices.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from bulkgen.io.columns import normalize_name


class Importer(NamedTuple):
    """The needs of one shop's importer.

    Attributes:
        signature: An export is this shop's if it has one heading from each of these lists.
        columns: The columns that every import file needs, as far as the export has them.
        product_columns: If the importer needs every variant of a product, the names of the column that links them.
        variant_column: The column that has a value in every variant's row.
        first_row_columns: The columns that the shop keeps only on a product's first row.
        row_key_columns: The columns that tell the rows of one product apart.
        dependencies: The further columns that are needed when a certain column is written.
    """

    signature: tuple[tuple[str, ...], ...] = ()
    columns: tuple[str, ...] = ()
    product_columns: tuple[str, ...] = ()
    variant_column: str = ""
    first_row_columns: tuple[str, ...] = ()
    row_key_columns: tuple[str, ...] = ("SKU",)
    dependencies: Mapping[str, tuple[str, ...]] = {}

    def needed_columns(self, columns: Iterable[str], written: Iterable[str]) -> list[str]:
        """Return those of an export's columns that the importer needs in a file that has the `written` ones."""
        names = list(self.columns)
        for name, needed in self.dependencies.items():
            if select_columns(written, [name]):
                names += needed
        return select_columns(columns, names)


SHOPIFY_HANDLES = ("Handle", "URL handle", "URL Handle")
SHOPIFY_OPTIONS = tuple(f"Option{number} {part}" for number in (1, 2, 3) for part in ("Name", "Value"))
SHOPIFY_PRODUCT_FIELDS = (
    "Title",
    "Body (HTML)",
    "Description",
    "Vendor",
    "Product Category",
    "Type",
    "Tags",
    "SEO Title",
    "SEO Description",
)
IMPORTERS = {
    # Without the options, Shopify replaces a product's variants with one default variant.
    "Shopify": Importer(
        signature=(SHOPIFY_HANDLES, ("Title", "Option1 Value", "Option1 value")),
        columns=(*SHOPIFY_HANDLES, "Title", *SHOPIFY_OPTIONS),
        product_columns=SHOPIFY_HANDLES,
        variant_column="Option1 Value",
        first_row_columns=SHOPIFY_PRODUCT_FIELDS,
        row_key_columns=(*SHOPIFY_OPTIONS, "Image Src", "Product image URL"),
        dependencies={"Image Alt Text": ("Image Src", "Product image URL")},
    ),
    # Without the store view, Magento would put a translation into the default view.
    "Magento": Importer(
        signature=(("store_view_code",),), columns=("sku", "store_view_code"), row_key_columns=("store_view_code",)
    ),
    # WooCommerce finds a product by either of these, and a product need not have an SKU.
    "WooCommerce": Importer(signature=(("ID",), ("SKU",)), columns=("ID", "SKU"), row_key_columns=("ID",)),
}


def detect_importer(columns: Collection[str]) -> Importer:
    """Return the importer of the shop whose export has these columns. That of an unknown shop needs nothing."""
    for importer in IMPORTERS.values():
        if all(any(name in columns for name in names) for names in importer.signature):
            return importer
    return Importer()


def select_columns(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the columns that have one of these names, ignoring letter case and spaces."""
    normalized = set(map(normalize_name, names))
    return [column for column in columns if normalize_name(column) in normalized]
