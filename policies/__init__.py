"""The policy presets and their calibrations."""
