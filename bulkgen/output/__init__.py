"""The files that users get: the Parquet output, exports, review sheets, filled inputs and HTML pages."""
