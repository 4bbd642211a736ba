"""The kernel `bytewise`: exact 8-bit products for x86 without VNNI. See routines.py."""
