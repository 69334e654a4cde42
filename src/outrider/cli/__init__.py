"""The `outrider` command-line interface."""
