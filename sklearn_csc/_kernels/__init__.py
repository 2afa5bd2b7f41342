"""The compiled code. Kernels are serial and release the GIL; callers bring the threads."""
