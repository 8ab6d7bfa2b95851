// This lists the report's rows.
showRows({ getFilters: (row) => row.tags.flatMap((tag) => (tag.startsWith("failed: ") ? ["failed", tag] : tag)) });
