"""What every layer uses: errors, limits, units and terminal output."""
