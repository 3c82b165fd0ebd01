"""Estimates the cost of the next build, and reports the timings of the last one."""
