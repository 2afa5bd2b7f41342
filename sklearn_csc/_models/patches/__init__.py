"""Denoising patch by patch."""
