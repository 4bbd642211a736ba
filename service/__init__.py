"""The HTTP service: decoding, admission, scheduling and encoding. Nothing here computes."""
