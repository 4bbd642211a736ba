"""Matrix products on the CPU and on OpenCL devices. `engines.runtime.Runtime` is the way in."""
