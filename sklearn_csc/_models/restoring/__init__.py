"""Undoing blur, block means and gaps, with a flow as the prior."""
