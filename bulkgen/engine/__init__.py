"""Scan, guard, send and publish: the only place that joins the rooms below it."""
