"""What every layer needs: errors, threads and loops, plug-ins, and options."""
