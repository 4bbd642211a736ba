"""`tensor_core`: products on NVIDIA's matrix units, through PTX inlined in OpenCL C."""
