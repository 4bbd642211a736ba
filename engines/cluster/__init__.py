"""The engine `cluster`: Dask's workers, each of which runs our own planner and kernels."""
