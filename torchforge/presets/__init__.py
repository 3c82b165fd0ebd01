"""Converts a plan into CMake presets and editor configuration files."""
