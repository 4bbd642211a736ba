"""The OpenCL engine: devices and their plumbing, and the kernels that run on them."""

import os

# PyOpenCL reads this on import. Its own caches need a writable home, and ours replace them.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
