"""Prices plans, from rates measured on the machine, and picks the cheapest."""
