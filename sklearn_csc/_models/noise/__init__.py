"""The one model of noise: its level, its spectrum, its outliers and its gaps."""
