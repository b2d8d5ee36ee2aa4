"""What --mode=check does: a few steps on these devices, against float32 on one CPU replica."""
