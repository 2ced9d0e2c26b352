"""What `tune`, `doctor` and `bench` run on a device."""
