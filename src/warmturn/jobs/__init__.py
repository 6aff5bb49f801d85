"""What the commands do, from launch to report. Private."""
