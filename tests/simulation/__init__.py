"""Seeded simulation of the whole runtime under faults. See docs/guarantees.md."""
