"""The files that users get: Parquet, exports, review sheets, filled inputs and pages."""
